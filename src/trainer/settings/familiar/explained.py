"""The names of other trainers that set nothing here, each with the sentence that says why."""

from trainer.settings.familiar import conversions
from trainer.settings.familiar.meaning import Rule, always, automatic, differs, lacking, no_equal

_AUTOMATIC = {
    "attn_implementation flash_attention flash_attn sdp_attention xformers_attention "
    "flex_attention eager_attention": "The attention kernel is chosen for the device.",
    "use_liger_kernel enable_liger_kernel liger_kernel_config liger_rope liger_rms_norm "
    "liger_glu_activation liger_swiglu liger_layer_norm liger_fused_linear_cross_entropy "
    "liger_cross_entropy cut_cross_entropy chunked_cross_entropy lora_mlp_kernel lora_qkv_kernel "
    "lora_o_kernel use_unsloth use_unsloth_gc flash_attn_cross_entropy flash_attn_rms_norm "
    "flash_attn_fuse_qkv flash_attn_fuse_mlp torch_compile_backend torch_compile_mode": (
        "Fused layers, and a loss that never holds all logits, are used where the model allows."
    ),
    "padding_free pad_to_sequence_len pad_to_multiple_of group_by_length eval_packing "
    "eval_sample_packing packing_strategy neat_packing sample_packing_sequentially pad_token": (
        "Records are packed into micro-batches with no padding, and never attend to each other."
    ),
    "per_device_eval_batch_size eval_batch_size eval_accumulation_steps auto_find_batch_size "
    "precompute_ref_batch_size": "Micro-batches are sized to fit memory.",
    "gradient_checkpointing_kwargs activation_checkpointing_kwargs use_gradient_checkpointing "
    "disable_gradient_checkpointing use_reentrant_gc": (
        "Gradient checkpointing is used for as few layers as memory allows."
    ),
    "torch_dtype pure_bf16 bf16_full_eval fp16_full_eval tf32 upcast_layernorm bfloat16 float16": (
        "Trained weights stay float32, and dtype sets the precision of products."
    ),
    "dataset_num_proc preprocessing_num_workers preprocessing_batch_size dataset_processes "
    "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor "
    "dataloader_persistent_workers dataset_prepared_path overwrite_cache tokenized_path cache_dir "
    "dataset_streaming streaming remove_unused_columns shuffle_merged_datasets shuffle_dataset": (
        "Data is streamed, tokenized once into the cache, and shuffled for each epoch."
    ),
    "model_type tokenizer_type tokenizer_use_fast use_fast_tokenizer is_llama_derived_model "
    "is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model lora_fan_in_fan_out "
    "low_cpu_mem_usage use_cache lora_task_type task_type": (
        "How a model is loaded follows from its own files."
    ),
    "eos_token eot_tokens": "The end token is the one that the chat template ends an answer with.",
    "ddp_timeout ddp_find_unused_parameters ddp_backend ddp_bucket_cap_mb ddp_broadcast_buffers "
    "local_rank average_tokens_across_devices": "The process group is set up for you.",
    "do_train do_eval eval_on_start": "A run trains, and evaluates if it has validation data.",
    "load_best_model_at_end metric_for_best_model greater_is_better": (
        "best/ keeps the best model by validation loss, or by `metric`; model/ is the last."
    ),
    "plot_loss logging_dir log_level disable_tqdm logging_first_step include_tokens_per_second "
    "include_num_input_tokens_seen": "Every run writes metrics.jsonl and report.html.",
    "save_only_model save_safetensors save_first_step save_on_each_node": (
        "Checkpoints are safetensors files, and hold the optimizer so that a run can resume."
    ),
    "auto_resume_from_checkpoints": "The same command resumes the run in `out`.",
    "precompute_ref_log_probs disable_dropout": (
        "Preference tuning has no dropout, and scores its reference once, before step 1."
    ),
    "evals_per_epoch": "Evaluations come after each epoch and every eval_interval steps.",
    "data_seed": "`seed` decides the order of the data too.",
    "strict": "Settings are always checked.",
}
_NO_EQUAL = {
    "push_to_hub hub_model_id hub_strategy hub_private_repo hub_revision hub_model_revision "
    "hub_always_push": "A run uploads nothing. Afterwards: trainer push RUN OWNER/NAME",
    "hub_token hf_token hf_hub_token ms_hub_token om_hub_token token use_auth_token "
    "hf_use_auth_token wandb_api_key swanlab_api_key comet_api_key": (
        "A secret is never a setting. Give it in a variable, such as HF_TOKEN or WANDB_API_KEY."
    ),
    "run_name project wandb_entity wandb_name wandb_run_id wandb_watch wandb_log_model wandb_mode "
    "wandb_project": "Set report_to, and the tracker's own variables, such as WANDB_PROJECT.",
    "overwrite_output_dir": (
        "A run in `out` is resumed, not replaced. To delete it first, pass --overwrite once."
    ),
    "deepspeed fsdp fsdp_config fsdp_version accelerate_config accelerator_config": (
        "DeepSpeed's and accelerate's files are not read. With several processes, FSDP shards a "
        "model that needs it, and offloads nothing to the CPU: see `parallel`."
    ),
    "num_processes num_machines": "Set `processes`, for each machine, and `nodes`.",
    "tensor_parallel_size context_parallel_size sequence_parallel_degree use_ray ray_num_workers": (
        "The parallel strategies are DDP and FSDP, under torchrun."
    ),
    "activation_offloading": "Activations are recomputed, never offloaded.",
    "use_bnb_nested_quant bnb_4bit_use_double_quant double_quantization bnb_4bit_quant_storage "
    "bnb_4bit_compute_dtype": "quantize_base nf4 has no options.",
    "loss_watchdog_threshold loss_watchdog_patience": "A high loss does not end a run.",
    "eval_table_size eval_max_new_tokens eval_table_max_new_tokens predict_with_generate "
    "do_predict compute_accuracy": "To score generated answers, set `metric`.",
    "use_vllm vllm_mode vllm_gpu_memory_utilization": "Answers are generated without vLLM.",
    "eval_delay": "Evaluations start with the run.",
    "env": "Set variables in the shell.",
    "debug": "To see what is trained, use `trainer inspect`.",
}
_DIFFERS = {
    "packing sample_packing": (
        "Packing is automatic here, but a batch counts records and not packed rows, so a step "
        "holds fewer tokens. To match, multiply grad_accum by the records that fit in seq_len."
    ),
    "neftune_noise_alpha": "NEFTune is not offered.",
    "loraplus_lr_ratio loraplus_lr_embedding": "LoRA+ is not offered: an adapter has one rate.",
    "pissa_init pissa_iter pissa_convert loftq_config": "Adapters start as plain LoRA.",
    "use_galore use_apollo use_badam use_adam_mini use_muon optim_args optim_target_modules": (
        "The optimizers are adamw, sgd and our own form of muon."
    ),
    "unfrozen_parameters freeze_trainable_layers freeze_trainable_modules use_llama_pro "
    "peft_layers_to_transform layers_to_transform": "Single layers cannot be chosen for training.",
    "label_smoothing_factor": "The supervised loss has no label smoothing.",
    "max_prompt_length max_prompt_len max_completion_length": (
        "Only seq_len limits a record, and cuts it at its end."
    ),
    "rope_scaling": "A model's RoPE is not rescaled.",
    "mask_history": "Every answer of a chat is trained, unless its turn is marked as no loss.",
    "dataloader_drop_last": "No record is dropped to fill a batch.",
    "dataset_exact_deduplication": "Duplicates are counted and kept.",
    "sync_ref_model ref_model": "The reference is the model that the run starts from.",
    "rpo_alpha": "For a supervised loss on the chosen answers, set sft_weight.",
    "top_k min_p": "Sampling has temperature and top_p.",
    "gptq qat fp8": "The kinds of quantised training are those of quantize_base.",
    "plugins": "Plugins are not run. Those that only bring faster kernels are not needed.",
}
_OWN_RULES = {
    "adam_epsilon": lacking(
        differs("AdamW's epsilon is 1e-8."), "1e-8", "1e-08", "1.0e-8", "1.0e-08"
    ),
    "bias": lacking(differs("An adapter trains no biases.")),
    "bnb_4bit_quant_type": lacking(differs("The 4-bit type is nf4."), "nf4"),
    "quantization_type": lacking(differs("The 4-bit type is nf4."), "nf4"),
    "truncation_mode": lacking(differs("A long record is cut at its end."), "keep_start"),
    "resume_from_checkpoint": Rule(conversions.resume),
}
ONLY_CONVERTED = (
    "datasets test_datasets eval_dataset dataset_dir dataset_mixer dataset_mixture "
    "dataset_splits stage rl finetuning_type template special_tokens lora_target_linear "
    "lora_model_dir adapter_name_or_path quantization_bit quantization_method saves_per_epoch "
    "pref_loss"
)

_BY_NAMES = {
    **{names: always(automatic(note)) for names, note in _AUTOMATIC.items()},
    **{names: lacking(no_equal(note)) for names, note in _NO_EQUAL.items()},
    **{names: lacking(differs(note)) for names, note in _DIFFERS.items()},
    ONLY_CONVERTED: always(no_equal("`trainer convert` reads it in another trainer's file.")),
    "dataset": always(no_equal("Set `data`: a file, a folder, or hf:NAME.")),
    **_OWN_RULES,
}
EXPLAINED = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
