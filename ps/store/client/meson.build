sources += files('convert.c', 'delete.c', 'flight.c', 'item.c', 'optimizer.c', 'plan.c',
  'post.c', 'request.c', 'sequence.c', 'set.c', 'spec.c', 'tensor.c')
