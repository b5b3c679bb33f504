sources += files('bundle.c', 'explain.c', 'operation.c', 'order.c', 'queue.c', 'request.c',
  'scope.c', 'stream.c', 'task.c', 'tasks.c')
