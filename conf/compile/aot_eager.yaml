name: aot_eager
