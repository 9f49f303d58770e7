import paged_on_cpu  # noqa: F401
