# shellcheck shell=bash
# Sourced by the commands beside it. `use_environment [EXTRA...]` moves to the repository's root and
# activates a virtual environment that holds the project and those extras, installing only if needed.
#
#   DYNABACKEND_VENV   the environment; it is created if missing (default: .venv in the repository)
#   PYTHON             the interpreter that creates it (default: python3)

require_supported_python() {
    if ! command -v "$1" >/dev/null; then
        echo "error: $1 was not found. Set PYTHON to a Python 3.11 or later." >&2
        exit 1
    fi
    if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: dynabackend needs Python 3.11 or later, and $1 is $("$1" --version 2>&1). $2" >&2
        exit 1
    fi
}

use_environment() {
    local root venv stamp fingerprint extra extras
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    venv=${DYNABACKEND_VENV:-$root/.venv}

    # Without pip, it is missing or its creation was cut short.
    if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
        require_supported_python "${PYTHON:-python3}" "Set PYTHON to a newer one."
        echo "Creating $venv" >&2
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    require_supported_python "$venv/bin/python" "Remove that environment, or set DYNABACKEND_VENV."
    venv=$(cd "$venv" && pwd)
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    cd "$root" || exit

    # The stamp has a line for each part that was installed, from this clone and this pyproject.toml.
    stamp=$venv/dynabackend-installed
    fingerprint="$root $(cksum <pyproject.toml)"
    for extra in project "$@"; do
        if ! grep -qsxF "$extra $fingerprint" "$stamp"; then
            extras=$(IFS=, && echo "$*")
            echo "Installing into $venv; with torch, the first time takes several GB" >&2
            python -m pip install --editable ".${extras:+[$extras]}"
            {
                grep -sF " $fingerprint" "$stamp" || true
                for extra in project "$@"; do echo "$extra $fingerprint"; done
            } | sort -u >"$stamp.new"
            mv "$stamp.new" "$stamp"
            break
        fi
    done
}
