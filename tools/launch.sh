# Shared by the dist_*.sh scripts. It uses $PYTHON, else the active environment, else the checkout's .venv.
TOOLS=$(dirname "${BASH_SOURCE[0]}")
INTERPRETER=${PYTHON:-python}
if [ -z "${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$TOOLS/../.venv/bin/python" ]; then
    INTERPRETER=$TOOLS/../.venv/bin/python
fi

# launch USAGE COUNT SCRIPT ARGUMENT...: the arguments are the caller's, and the COUNT-th is the number of processes.
launch() {
    local place=$(($2 + 3))
    if [[ ! ${!place:-} =~ ^[1-9][0-9]*$ ]]; then
        echo "Usage: [NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 PORT=29500] $0 $1" >&2
        exit 2
    fi
    exec "$INTERPRETER" "$TOOLS/launch.py" "$TOOLS/$3" "$2" "$0" "${@:4}"
}
