cli_sources = files('args.c', 'main.c', 'model.c', 'text.c')
cli_sources += files('launch.c', 'launch_command.c', 'launch_output.c', 'launch_tree.c', 'roles.c')
cli_sources += files('plan.c', 'topo.c', 'topo_json.c', 'topo_tables.c')
cli_sources += files('bench.c', 'bench_memory.c', 'bench_options.c', 'bench_report.c',
  'bench_timing.c')
cli_sources += files('bench_model.c', 'bench_model_report.c', 'bench_reshard.c', 'bench_shards.c',
  'bench_sync.c', 'bench_workload.c', 'bench_checkpoint.c')
cli_sources += files('bench_end.c', 'bench_exchange.c', 'bench_exchange_report.c')
cli_sources += files('checkpoint.c', 'checkpoint_import.c', 'checkpoint_merge.c',
  'checkpoint_show.c', 'checkpoint_terminal.c', 'checkpoint_verify.c')
cli_sources += files('doctor.c', 'doctor_child.c', 'doctor_findings.c', 'doctor_gpu.c',
  'doctor_host.c', 'doctor_job.c', 'doctor_link.c', 'doctor_matrix.c', 'doctor_rdma.c',
  'doctor_report.c', 'doctor_trial.c')
cli_sources += files('status.c', 'status_findings.c', 'status_process.c', 'status_tally.c',
  'status_text.c')
payload_sources = files('bench_payload.c', 'bench_values.c') # scripts/peers has them too
cli_sources += payload_sources

shardvan_cli = executable('shardvan', cli_sources, dependencies: internal, install: true)
