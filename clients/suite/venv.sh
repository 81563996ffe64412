# shellcheck shell=bash
# use_venv NAME REQUIREMENTS...: puts a virtual environment with those pinned files first on the PATH.
use_venv() {
  local tools=${ONCEWARD_CI_TOOLS:-$HOME/.cache/onceward-ci}
  local name=$1 venv
  shift
  venv=$tools/$name-$(cat "$@" | sha256sum | cut -c1-12)
  mkdir -p "$tools"
  (
    flock 9
    if [[ ! -e $venv/.ready ]]; then
      [[ -x $tools/uv/bin/uv ]] || python3 -m pip install -q --root-user-action=ignore --target "$tools/uv" uv==0.14.0
      "$tools/uv/bin/uv" venv -q --clear --python python3 "$venv"
      "$tools/uv/bin/uv" pip install -q --python "$venv" "${@/#/--requirements=}"
      touch "$venv/.ready"
    fi
  ) 9>"$tools/venv.lock"
  export PATH=$venv/bin:$tools/uv/bin:$PATH
}
