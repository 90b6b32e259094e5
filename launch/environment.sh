# Sourced by the other scripts: enters the repository and its virtual environment, .venv, making or
# refreshing that when Python, the dependencies or the extension have changed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
needed=$(<.python-version)
is_recent() { "$1" -c "import sys; sys.exit(sys.version_info < (${needed/./, }))" 2>/dev/null; }
if [[ ! -x .venv/bin/pip ]] || ! is_recent .venv/bin/python; then
  python=${PYTHON:-$(is_recent python3 && echo python3 || echo "python$needed")}
  if ! is_recent "$python"; then
    echo "overlap needs Python $needed or later. Install it, or set PYTHON to its path." >&2
    exit 1
  fi
  "$python" -m venv --clear .venv
fi
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH

inputs=$(find pyproject.toml CMakeLists.txt csrc -type f | sort | xargs sha256sum | sha256sum)
if [[ ! -f .venv/built-from || $(<.venv/built-from) != "$inputs" ]]; then
  echo "Installing into .venv. The first time takes a few minutes." >&2
  pip install --quiet "torch>=2.16" numpy
  # The CUDA 12 and 13 wheels overwrite each other's files, so the extra has to match torch.
  cuda=$(python -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
  pip install --quiet --editable ".[dev${cuda:+,cu$cuda}]"
  echo "$inputs" >.venv/built-from
fi
