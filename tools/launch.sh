# Shared by dist_train.sh and dist_test.sh. It uses $PYTHON, else the active environment, else the checkout's .venv.
TOOLS=$(dirname "${BASH_SOURCE[0]}")
if [ -z "${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] && [ -x "$TOOLS/../.venv/bin/python" ]; then
    PYTHON=$TOOLS/../.venv/bin/python
fi
PYTHON=${PYTHON:-python}
CLUSTER=("NNODES=${NNODES:=1}" "NODE_RANK=${NODE_RANK:=0}" "MASTER_ADDR=${MASTER_ADDR:=127.0.0.1}" "PORT=${PORT:=29500}")

launch() {
    exec "$PYTHON" -m torch.distributed.run --nnodes="$NNODES" --node_rank="$NODE_RANK" --master_addr="$MASTER_ADDR" \
        --master_port="$PORT" --nproc_per_node="$1" "$TOOLS/$2" "${@:3}" --launcher pytorch
}
