#!/usr/bin/env bash
# Train across SLURM's time limit: sbatch --time 4:00:00 examples/requeue.sbatch sft --config run.yaml
# The notice of 300 seconds must cover one step and one checkpoint.
#SBATCH --requeue --open-mode=append --signal=USR1@300

srun trl "$@" # after a requeue it goes on from its last checkpoint, if it has one
status=$?
if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
