"""Models, data, training, evaluation and export. It knows no cluster and no orchestrator."""

from weightline.ml.models.kernels_internals import keep_bitsandbytes_off_the_hub

# Here, since PEFT and TRL import it, and do so in `plan` as well as in jobs.
keep_bitsandbytes_off_the_hub()
