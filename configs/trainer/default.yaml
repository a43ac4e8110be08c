# Other arguments of Lightning's Trainer, such as max_time, may be added.
max_steps: null
val_check_interval: null # in steps, at most 1000
log_every_n_steps: 50
accelerator: auto
devices: 1
precision: null # 32-true; for images bf16-mixed, if the processor has it
enable_progress_bar: true
callbacks: null # Lightning's, each by its _target_; they can monitor train/loss and val/loss
logger: null # likewise, beside the run's own TensorBoard events
