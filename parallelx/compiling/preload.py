"""Imported by the fork server for a compiled job. None of these starts a thread or a process."""

import torch._functorch.aot_autograd
import torch._inductor.codegen.cpp
import torch._inductor.compile_fx
import torch._inductor.lowering  # noqa: F401
