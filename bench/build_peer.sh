#!/usr/bin/env bash
# Builds the peer, the llama-cpp-python package with CUDA, for an H100 or H200. It needs no GPU.
#   build_peer.sh OUT.tar.xz        45 minutes on 2 cores: run it in the background, and keep the file (26 MB)
# On the GPU machine, unpack it, put that folder on PYTHONPATH, and add CUDA's lib64 to LD_LIBRARY_PATH.
set -euo pipefail
out=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create -y -q -p "$work/cuda" -c conda-forge cuda-version=13.0 \
    cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-cccl libcublas-dev
# Only its header is used, and there is no build of it for 13.0.
micromamba create -y -q -p "$work/nvml" -c conda-forge cuda-nvml-dev
cp "$work/nvml/targets/x86_64-linux/include/nvml.h" "$work/cuda/targets/x86_64-linux/include/"
flags=(
    -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=90-real "-DCMAKE_CUDA_COMPILER=$work/cuda/bin/nvcc"
    "-DCUDAToolkit_ROOT=$work/cuda/targets/x86_64-linux"
    -DGGML_CUDA_GRAPHS=ON -DGGML_CUDA_NCCL=OFF -DGGML_CUDA_FA_QUANTS=f16-f16
    -DGGML_NATIVE=OFF -DGGML_{SSE42,AVX,AVX2,BMI2,FMA,F16C,AVX_VNNI,AVX512,AVX512_VBMI,AVX512_VNNI,AVX512_BF16}=ON
    -DGGML_AMX_{TILE,INT8}=ON -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF
)
CMAKE_ARGS="${flags[*]}" CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) nice python3 -m pip install -v --no-deps --no-cache-dir \
    --no-binary llama-cpp-python --target "$work/site" llama-cpp-python==0.3.38 diskcache

# A wheel holds each library three times, under its three names.
for library in "$work"/site/llama_cpp/lib/*.so.*.*; do
    ln -sf "$(basename "$library")" "${library%.*.*}"
    ln -sf "$(basename "$library")" "${library%.*.*.*}"
done
tar cJf "$out" -C "$work/site" llama_cpp diskcache
