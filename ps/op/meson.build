sources += files('inquiry.c', 'order.c', 'signal.c', 'task.c')
