"""SSH, files, engines, jobs and framework settings, for machines of any cloud resource."""
