#!/usr/bin/env bash
# Installs what the tests need to run and compile every target without a GPU:
#
#   .tools/pocl     PoCL, which runs OpenCL on the CPU
#   .tools/vulkan   lavapipe and a Vulkan loader, which run WGSL on the CPU
#   .tools/rocm     hiprtc, which compiles HIP
#   .tools/hip      a recent hip-python, beside the one in .venv that matches that hiprtc
#   .tools/dawn     Dawn, which checks WGSL as Chrome does, TypeScript, which checks exported declarations,
#                   and VS Code's TextMate engine, which runs the highlighting grammar
#   .venv           NVRTC, which compiles CUDA, and the Python bindings of NVRTC and hiprtc
#
# Chromium, which runs exported JavaScript, is a system package. It is installed only for root, and only with apt.
#
# `make test` then finds them through .tools/env.sh, which a shell may source too. Running this again installs only
# what is missing.
set -euo pipefail

cd "$(dirname "$0")/.."
tools=$PWD/.tools
# hip-python binds one release of ROCm, so these two change together.
rocm=6.3.3
hip_python=6.3.3.540.31
newest_hip_python=10.0.0.0.1.2

problems=()
[ "$(uname -sm)" = "Linux x86_64" ] || problems+=("these drivers are built for Linux on x86_64, and this is $(uname -sm)")
command -v micromamba >/dev/null ||
    problems+=("micromamba is missing; install it as https://mamba.readthedocs.io says, and put it on PATH")
command -v npm >/dev/null ||
    problems+=("npm is missing; install Node.js 20 or later with npm, from your system's packages or https://nodejs.org")
[ -x .venv/bin/python ] || problems+=("there is no .venv; run \`make drivers\`, which makes it")
if [ ${#problems[@]} -gt 0 ]; then
    printf 'error: %s\n' "${problems[@]}" >&2
    exit 1
fi

# Each has a prefix of its own, since they need different releases of LLVM.
from_conda_forge() {
    local prefix=$tools/$1
    shift
    if [ "$(cat "$prefix/installed" 2>/dev/null)" != "$prefix $*" ]; then
        echo "installing $*"
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
        # A prefix holds its own path, so one that has moved is installed again.
        echo "$prefix $*" >"$prefix/installed"
    fi
}

mkdir -p "$tools/lib" "$tools/dawn"
from_conda_forge pocl pocl-cpu
from_conda_forge vulkan mesa-lavapipe libvulkan-loader
from_conda_forge rocm "hip-runtime-amd=$rocm"
# The tests load PoCL and lavapipe into one process, in either order.
.venv/bin/python scripts/unshare_symbols.py "$tools"/vulkan/lib/libLLVM.so.*

echo "installing Dawn, TypeScript and a TextMate engine"
npm install --prefix "$tools/dawn" --loglevel error --no-audit --no-fund webgpu@0.6 typescript@5 \
    vscode-textmate@9 vscode-oniguruma@2

if ! command -v chromium >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        echo "installing Chromium"
        apt-get update --quiet=2
        DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --yes --no-install-recommends chromium
    else
        echo "note: the browser tests are skipped until \`chromium\` is on PATH; install it from your system's packages" >&2
    fi
fi

echo "installing NVRTC and hip-python"
# `make` has already chosen a release of CUDA if there is an NVIDIA driver.
cuda=$(.venv/bin/python -m pip show --quiet nvidia-cuda-nvrtc-cu12 2>/dev/null && echo cuda12 || echo cuda13)
.venv/bin/python -m pip install --quiet --editable ".[$cuda]" "hip-python==$hip_python"
[ -d "$tools/hip/hip_python-$newest_hip_python.dist-info" ] ||
    .venv/bin/python -m pip install --quiet --upgrade --target "$tools/hip" "hip-python==$newest_hip_python"

# Only these two go on the library path. A whole prefix there would replace the system's C++ library.
ln -sf ../rocm/lib/libhiprtc.so ../vulkan/lib/libvulkan.so.1 "$tools/lib"

{
    echo "# Puts the CPU drivers in place of the system's OpenCL and Vulkan drivers and its ROCm."
    printf 'export %s=%q\n' \
        OCL_ICD_VENDORS "$tools/pocl/etc/OpenCL/vendors" \
        VK_ICD_FILENAMES "$tools/vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json" \
        ROCM_PATH "$tools/rocm" \
        CUBEC_NEWEST_HIP "$tools/hip" \
        CUBEC_DAWN_DIR "$tools/dawn"
    printf 'export LD_LIBRARY_PATH=%q"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\n' "$tools/lib"
} >"$tools/env.sh"
echo "Done. \`make test\` uses these drivers; for a shell, run: . .tools/env.sh"
