malloc_async = None


def set_allocator(allocator):
    pass
