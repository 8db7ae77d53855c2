#!/usr/bin/env bash
# Gives each peer an environment of its own. Needs uv, g++ and PufferLib's source archive.
#   benchmarks/peers/install.sh FOLDER pufferlib-3.0.0.tar.gz
set -euo pipefail
pufferlib=$(realpath "$2")
mkdir -p "$1" && cd "$1"

environment() {
  uv venv --quiet --allow-existing --seed --python "$2" "$1"
  uv pip install --quiet --python "$1/bin/python" "${@:3}"
}

environment sb3 3.14 stable-baselines3==2.9.2 torch==2.16.0 envpool==1.2.7
environment rl_games 3.12 rl-games==1.6.5 torch==2.16.0 envpool==1.2.7
environment sample_factory 3.12 sample-factory==2.1.1 torch==2.11.0 envpool==1.2.7 # It needs torch.jit.script.

# CleanRL's scripts need gym's interface. Its own requirements would bring torch 1.
environment cleanrl 3.11 torch==2.16.0 'numpy<2' envpool==0.9.0 gym==0.23.1 gym3 tensorboard setuptools
cleanrl/bin/pip install -qq --no-deps --only-binary=:all: --python-version 3.10 --ignore-requires-python --upgrade \
  --target cleanrl/lib/python3.11/site-packages procgen==0.10.7 cleanrl==1.2.0

# Only PufferLib's trainer is built, for the CPU. With these folders in place, it downloads nothing for its own games.
environment puffer 3.12 torch==2.16.0 'numpy<2' envpool==1.2.7 setuptools cython
tar xzf "$pufferlib"
mkdir -p pufferlib-3.0.0/{raylib-5.5_{webassembly,linux_amd64},box2d-{web,linux-amd64}}
sed -i -e '1i c_extension_paths = []' -e 's/shutil.which("nvcc")/False/' pufferlib-3.0.0/setup.py
NO_OCEAN=1 uv pip install --quiet --no-build-isolation --python puffer/bin/python ./pufferlib-3.0.0
