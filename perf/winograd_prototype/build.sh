#!/bin/sh
# Run from this folder, in a built checkout. In the second library, a barrier that never completes traps.
set -e
flags="-O3 -std=c++20 -gencode=arch=compute_90a,code=sm_90a -cudart static -shared -Xcompiler=-fPIC -Xptxas=-v"
flags="$flags -Xlinker=--exclude-libs,ALL -Xlinker=-Bsymbolic -I../../csrc -I../../build/kernels"
nvcc $flags f23.cu -o f23.so
nvcc $flags -DVK_DEBUG f23.cu -o f23_bounded.so
