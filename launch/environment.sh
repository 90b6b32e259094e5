# Sourced by the other scripts: enters the repository and its virtual environment, .venv, making or
# refreshing that when the dependencies or the extension have changed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH

inputs=$(find pyproject.toml CMakeLists.txt csrc -type f | sort | xargs sha256sum | sha256sum)
if [[ ! -f .venv/built-from || $(<.venv/built-from) != "$inputs" ]]; then
  echo "Installing into .venv. The first time takes a few minutes." >&2
  pip install --quiet "torch>=2.11" numpy
  # The CUDA 12 and 13 wheels overwrite each other's files, so the extra has to match torch.
  cuda=$(python -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
  pip install --quiet --editable ".[dev${cuda:+,cu$cuda}]"
  echo "$inputs" >.venv/built-from
fi
