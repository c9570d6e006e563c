// The layout of one layer's KV cache. For each head, a page holds keys as [head_dim, PAGE] and then
// values as [PAGE, head_dim]. Keys are transposed so that scores need no sum across lanes.

#pragma once

#include "kernel.h"

enum { PAGE = 16 };  // PAGE_SIZE in Python

struct cache {
    char *pages;
    i64 dtype;
    i64 kv_heads;
    i64 head_dim;
};

// Return the size of one head's keys in a page. Its values follow, and have the same size.
INLINE i64 key_bytes(const struct cache *cache) {
    return PAGE * cache->head_dim * itemsize(cache->dtype);
}

INLINE char *page_keys(const struct cache *cache, i64 page, i64 kv_head) {
    return cache->pages + (page * cache->kv_heads + kv_head) * 2 * key_bytes(cache);
}
