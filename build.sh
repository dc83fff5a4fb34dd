#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'USAGE'
usage: ./build.sh [command] [arguments]

  build [--arch 8.0,9.0 ...]  compile ahead of time, as `python -m ds_ops build` does (the default)
  demo [model] [options]      `python -m ds_ops generate --report --compare`, by default on a small chat model
  serve [model] [options]     `python -m ds_ops serve`: OpenAI's protocol, by default for the demo's model
  test [pytest arguments]     run the tests, with a worker for each core; the slow ones only if their file is named
  test --all [the same]       run the slow ones too, and then the model tests on the oldest transformers
  test-on RELEASE [the same]  run all tests on that release of transformers, such as 5.17, fetched into build/ if need be
  bench [arguments]           time the kernels beside their peers, on a GPU
  bench-generate [arguments]  time generation beside transformers, on a GPU
  bench-weights [arguments]   time projections and a model in 16, 8 and 4 bits, on a GPU
  bench-families [arguments]  time experts, newer architectures, small models and adapters beside transformers, on a GPU
  bench-mixers [arguments]    time delta nets, latent attention and heads of 512 beside their peers, on a GPU
  bench-speculate [arguments] time speculation beside plain generation, on a GPU
  bench-serve [arguments]     time continuous batching beside nano-vllm and transformers, on a GPU
  bench-http [arguments]      time the server beside the Batcher's own rate, on a GPU
  lint                        check formatting, types and layers

Each command runs in the first Python that has what it needs: the active environment's, .venv's or the system's.
If none does, it installs the packages into .venv. No other environment is ever changed.
DS_OPS_TEST_EXTRAS=ray,lm-eval,compressed-tensors installs those too; without them, their tests are skipped.
USAGE
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv_python=$root/.venv/bin/python
torch_release=2.13.0
oldest_transformers=5.17.0
pytest=(-m pytest -p tests.selection) # that plugin chooses the tests and the number of workers
test_extras=test,serve${DS_OPS_TEST_EXTRAS:+,$DS_OPS_TEST_EXTRAS}
demo_model=HuggingFaceTB/SmolLM2-135M-Instruct

say() { echo "build.sh: $*" >&2; }

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# has_packages PYTHON EXTRAS: whether it has the dependencies in pyproject.toml, with those of the extras.
has_packages() {
  "$1" - "$root/pyproject.toml" "$2" 2>/dev/null <<'PYTHON'
import sys, tomllib
from importlib.metadata import version
from packaging.requirements import Requirement

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
extras = (project["optional-dependencies"].get(extra, []) for extra in sys.argv[2].split(","))
wanted = map(Requirement, sum(extras, project["dependencies"]))
sys.exit(not all(each.specifier.contains(version(each.name), prereleases=True) for each in wanted))
PYTHON
}

make_venv() {
  for candidate in python3 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv "$root/.venv"
      return
    fi
  done
  say "ds_ops needs Python 3.11 or later, and there is none on PATH"
  exit 1
}

pip() { "$venv_python" -m pip "$@"; }

# torch's default build for Linux brings gigabytes of CUDA libraries, which are of no use without a GPU.
install_cpu_torch() {
  local build=torch==$torch_release+cpu
  if pip install --dry-run --no-deps "$build" >/dev/null 2>&1; then
    pip install --quiet "$build"
  elif ! pip install --quiet --no-deps --index-url https://download.pytorch.org/whl/cpu "$build"; then
    say "no CPU build of torch is on offer: taking the default build"
  fi
}

# install_packages EXTRAS
install_packages() {
  say "installing the dependencies into $root/.venv, which takes a few minutes, once"
  pip --version >/dev/null 2>&1 || make_venv
  if [[ $(uname) == Linux ]] && ! has_gpu && ! pip show torch >/dev/null 2>&1; then
    install_cpu_torch
  fi
  # Without "compat", a script beside a checkout named ds_ops would import that folder as an empty package.
  pip install --quiet --config-settings editable_mode=compat --editable "$root${1:+[$1]}"
}

# set_up [EXTRAS]: sets $python to an interpreter that has the packages, and that imports ds_ops from this checkout.
set_up() {
  local extra=${1:-} active=${VIRTUAL_ENV:-${CONDA_PREFIX:-}}
  python=
  for candidate in ${active:+"$active/bin/python"} "$venv_python" python3; do
    if has_packages "$candidate" "$extra"; then
      python=$candidate
      break
    fi
  done
  if [[ -z $python ]]; then
    if [[ $extra == bench* ]] && ! has_gpu; then
      say "the benchmark times CUDA kernels, and nvidia-smi finds no GPU: run it on a machine with one"
      exit 1
    fi
    # A host with no network runs the tests without the audio library, and skips those that need it.
    install_packages "${extra/test/test,audio}"
    python=$venv_python
  fi
  PATH=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
}

# has_transformers RELEASE: whether it is the one in $python's environment.
has_transformers() {
  [[ $("$python" -c 'from importlib.metadata import version; print(version("transformers"))'). == "$1".* ]]
}

# use_transformers RELEASE: makes $python import that release, and leaves its environment as it is.
use_transformers() {
  local folder
  export DS_OPS_TEST_TRANSFORMERS=$1 # a test compares it with what was imported
  ! has_transformers "$1" || return 0
  folder=$root/build/transformers-$1-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
  if [[ ! -d $folder ]]; then
    say "installing transformers $1 into $folder, once"
    rm -rf "$folder.partial"
    # With its dependencies, since releases differ in the huggingface_hub that they need.
    "$python" -m pip install --quiet --no-warn-conflicts --target "$folder.partial" "transformers==$1.*"
    mv "$folder.partial" "$folder"
  fi
  PYTHONPATH=$folder:$PYTHONPATH
  # The environment's huggingface_hub may register a pytest plugin that the one now before it lacks.
  if [[ ! -f $folder/huggingface_hub/_pytest_plugin.py ]]; then
    export PYTEST_ADDOPTS="-p no:huggingface_hub ${PYTEST_ADDOPTS:-}"
  fi
}

# test_all [pytest arguments]: a failure on the installed transformers does not keep the oldest from its turn.
test_all() {
  local status=0 oldest_status=0
  "$python" "${pytest[@]}" "$@" || status=$?
  [[ $status -le 1 ]] || return $status # interrupted, or no test was run
  if has_transformers "$oldest_transformers"; then
    return $status
  fi
  say "now on transformers $oldest_transformers, the oldest that ds_ops supports"
  use_transformers "$oldest_transformers"
  # Paths among the arguments take the place of these. One checkpoint is enough here, and the vision layer and the
  # replicas' module use nothing of transformers.
  local paths=(tests/{models,loading,runtime,batching,inject,server} tests/{cache/test_dynamic,commands/test_generate}.py)
  paths+=(tests/test_transformers_release.py)
  DS_OPS_TEST_MODEL=${DS_OPS_TEST_MODEL:-EleutherAI/pythia-14m} "$python" "${pytest[@]}" \
    -o "testpaths=${paths[*]}" --ignore tests/models/test_vision.py --ignore tests/server/test_replicas.py "$@" || oldest_status=$?
  [[ $oldest_status == 0 || $oldest_status == 5 ]] || return $oldest_status # 5: the arguments chose none of these
  return $status
}

lint() {
  local status=0
  ruff check . || status=1
  ruff format --check . || status=1
  find csrc -type f \( -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \) \
    -exec clang-format --dry-run --Werror {} + || status=1
  lint-imports --no-logo || status=1
  mypy || status=1
  return $status
}

command=build
if [[ $# -gt 0 && ($1 != -* || $1 == -h || $1 == --help) ]]; then
  command=$1
  shift
fi

case $command in
  build)
    set_up
    exec "$python" -m ds_ops build "$@"
    ;;
  demo)
    [[ $# -gt 0 && $1 != -* ]] || set -- "$demo_model" "$@"
    set_up
    exec "$python" -m ds_ops generate --report --compare --max-new-tokens 64 "$@"
    ;;
  serve)
    [[ $# -gt 0 && $1 != -* ]] || set -- "$demo_model" "$@"
    set_up serve
    exec "$python" -m ds_ops serve "$@"
    ;;
  test)
    set_up "$test_extras"
    cd "$root"
    arguments=()
    for argument; do [[ $argument == --all ]] || arguments+=("$argument"); done
    [[ ${#arguments[@]} -lt $# ]] || exec "$python" "${pytest[@]}" --leave-out-slow "$@"
    test_all ${arguments[@]+"${arguments[@]}"} # to bash 3, an empty array is unset
    ;;
  test-on)
    [[ ${1:-} =~ ^[0-9]+(\.[0-9]+){1,2}$ ]] || { say "test-on needs a transformers release, such as 5.17"; exit 2; }
    set_up "$test_extras"
    use_transformers "$1"
    cd "$root"
    exec "$python" "${pytest[@]}" "${@:2}"
    ;;
  bench)
    set_up bench
    exec "$python" "$root/benchmarks/attention.py" "$@"
    ;;
  bench-generate)
    set_up bench
    exec "$python" "$root/benchmarks/generate.py" "$@"
    ;;
  bench-weights)
    set_up bench
    exec "$python" "$root/benchmarks/weights.py" "$@"
    ;;
  bench-families)
    set_up bench
    exec "$python" "$root/benchmarks/families.py" "$@"
    ;;
  bench-mixers)
    set_up bench
    exec "$python" "$root/benchmarks/mixers.py" "$@"
    ;;
  bench-speculate)
    set_up bench
    exec "$python" "$root/benchmarks/speculation.py" "$@"
    ;;
  bench-serve)
    set_up bench
    exec "$python" "$root/benchmarks/serve.py" "$@"
    ;;
  bench-http)
    set_up bench,serve
    exec "$python" "$root/benchmarks/server.py" "$@"
    ;;
  lint)
    [[ $# -eq 0 ]] || { say "lint takes no arguments"; exit 2; }
    set_up lint,serve # mypy reads the server's libraries
    cd "$root"
    lint
    ;;
  -h | --help | help) usage ;;
  *)
    say "there is no command '$command'"
    usage >&2
    exit 2
    ;;
esac
