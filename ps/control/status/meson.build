sources += files('report.c', 'survey.c')
