sources += files('block.c', 'cluster.c', 'convert.c', 'declare.c', 'delete.c', 'handle.c', 'item.c',
  'legs.c', 'optimizer.c', 'ordered.c', 'post.c', 'recall.c', 'restore.c', 'round.c', 'sequence.c',
  'set.c', 'spec.c', 'store.c', 'tensor.c', 'version.c', 'view.c')
