name: cudagraphs
