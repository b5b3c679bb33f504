sources += files(
  'checkpoint.c', 'chore.c', 'collective.c', 'contact.c', 'convert.c', 'delete.c', 'echo.c', 'embedded.c',
  'errands.c', 'flight.c', 'group.c', 'host.c', 'inquiry.c', 'item.c', 'leader.c', 'local_round.c',
  'node.c', 'optimizer.c', 'order.c',
  'pieces.c', 'plan.c', 'post.c', 'recovery.c', 'report.c', 'request.c', 'series.c',
  'set.c', 'share.c', 'signal.c', 'spec.c', 'task.c', 'team.c', 'team_nccl.c', 'team_shm.c',
  'tensor.c', 'windows.c',
)
