#!/bin/bash
top=$(dirname "$(readlink -f "$0")")
for part in "$top/$SLURM_SCRIPT_CONTEXT.d"/*."$SLURM_SCRIPT_CONTEXT"; do
    [ ! -x "$part" ] || "$part" || exit
done
