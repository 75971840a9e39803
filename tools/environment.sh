# Sourced by demo.sh and test.sh: `prepare FOLDER PIP_ARGUMENTS...` installs into a virtual
# environment in the checkout, and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prepare() {
  local folder=$1
  shift
  [ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
  source "$folder/bin/activate"
  echo "Installing into $folder ..." >&2
  pip install --quiet "$@"
}
