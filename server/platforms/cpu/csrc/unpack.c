// The unpacking functions that unpack.h declares. Their code is large, so all loops share one copy.

#include "unpack.h"

#include "float8.h"

// Copy `count` runs of `bytes` that are `stride` apart to rows of `width` bytes, padded with zeros.
static __attribute__((noinline)) void copy_padded(void *out, i64 width, const char *source,
                                                  i64 stride, i64 count, i64 bytes) {
    memset(out, 0, count * width);
    for (i64 i = 0; i < count; i++) memcpy((char *)out + i * width, source + i * stride, bytes);
}

void copy_edge(uvec edge[LANES], const char *source, i64 stride, i64 rows, i64 columns) {
    memset(edge, 0, LANES * sizeof(uvec));
    copy_padded(edge, sizeof(uvec), source, stride, min(rows, LANES), 4 * min(columns, LANES));
}

// Unpack four AWQ rows to one quad for each vector of a tile.
INLINE void awq_quads(uvec *quads, const uvec rows[4]) {
    const uvec nibble = awq_nibble((uvec)lane_ids());
#if defined(__AVX2__)
    uvec bytes[4];
    awq_bytes(bytes, rows);
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        quads[j] = nibbles_of(awq_lanes(bytes, j) >> nibble % 2 * 4, 0);
    }
#else
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
        uvec quad = {0};
        UNROLL for (int i = 0; i < 4; i++) {
            const uvec nibbles = (rows[i][j / 2] >> j % 2 * 8) >> nibble * 4 & 15;
            quad |= nibbles << (i / 2 + i % 2 * 2) * 8;
        }
        quads[j] = quad;
    }
#endif
}

static void unpack_input_major(uvec *restrict quads, const struct packed *mat, i64 output,
                               struct range inputs) {
    const i64 depth = (inputs.stop - inputs.first) / 4, row_inputs = mat->layout == AWQ ? 1 : 8;
    const char *source = values_at(mat, inputs.first, output);
    i64 stride = row_inputs * mat->height / 2;
    uvec edge[MAX_K_BLOCK];
    if (output + TILE_OUTPUTS > mat->height) {
        copy_padded(edge, row_inputs * sizeof(uvec), source, stride, 4 * depth / row_inputs,
                    row_inputs * (mat->height - output) / 2);
        source = (const char *)edge, stride = row_inputs * sizeof(uvec);
    }
    if (mat->layout == AWQ) {
        for (i64 q = 0; q < depth; q++) {
            uvec rows[4];
            awq_rows(rows, source + (q / 2 * 8 + q % 2) * stride, stride, 0);
            awq_quads(quads + q * TILE_VECTORS, rows);
        }
        return;
    }
    for (i64 q = 0; q < depth; q += 2, source += stride) {
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
            const uvec words = load_words(source + j * sizeof(uvec));
            quads[q * TILE_VECTORS + j] = nibbles_of(words, 0);
            quads[(q + 1) * TILE_VECTORS + j] = nibbles_of(words, 1);
        }
    }
}

INLINE void integer_quads(uvec *quads, i64 step, const uvec words[LANES], int layout) {
    UNROLL for (int i = 0; i < LANES; i += 1 + is_8_bit(layout), quads += 2 * step) {
        quads[0] = integer_quad(words + i, 0, layout);
        quads[step] = integer_quad(words + i, 1, layout);
    }
}

void unpack_vector(uvec *restrict quads, i64 step, const struct packed *mat, i64 output,
                   struct range inputs) {
    const int shift = is_8_bit(mat->layout) ? 2 : 3;  // from inputs to words
    for (i64 at = inputs.first >> shift; at < inputs.stop >> shift; at += LANES) {
        uvec words[LANES];
        transposed_words(words, mat, output, at, mat->width >> shift);
        if (mat->layout == FP8) {
            UNROLL for (int i = 0; i < LANES; i++) quads[i * step] = swap_middle(words[i]);
        } else if (mat->layout == W4A16) {
            integer_quads(quads, step, words, W4A16);
        } else if (mat->layout == INT8) {
            integer_quads(quads, step, words, INT8);
        } else {
            integer_quads(quads, step, words, NVFP4);
        }
        quads += (LANES << shift) / 4 * step;
    }
}

void unpack_tile(uvec *quads, const struct packed *mat, i64 output, struct range inputs) {
    if (is_input_major(mat)) {
        unpack_input_major(quads, mat, output, inputs);
        return;
    }
    for (i64 j = 0; j < TILE_VECTORS && output + j * LANES < mat->height; j++) {
        unpack_vector(quads + j, TILE_VECTORS, mat, output + j * LANES, inputs);
    }
}

// Gather `count` elements of 1, 2 or 4 bytes that are `step` bytes apart, and zero the rest of
// `total`.
static __attribute__((noinline)) const char *gather(char *restrict out, const char *source,
                                                    i64 step, i64 size, i64 count, i64 total) {
    if (size == 2) {
        _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++) {
            memcpy(out + 2 * i, source + i * step, 2);
        }
    } else if (size == 1) {
        _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++) out[i] = source[i * step];
    } else {
        for (i64 i = 0; i < count; i++) memcpy(out + 4 * i, source + i * step, 4);
    }
    if (count < total) memset(out + count * size, 0, (total - count) * size);
    return out;
}

// Load LANES adjacent scales.
INLINE vec adjacent_scales(const struct packed *mat, const char *source) {
    if (mat->layout != NVFP4) return load(source, 0, LANES, mat->scale_dtype);
    return load_float8(source) * (splat_bits(mat->global_scale) * 0.5f);
}

// Return the scale of an 8-bit block, which all lanes of a vector share.
static __attribute__((noinline)) vec block_scale(const struct packed *mat, i64 group, i64 output) {
    const uint32_t block = (uint32_t)min(output, mat->height - 1) / (uint32_t)mat->block_height;
    return splat(load(mat->scales, block * mat->groups + group, 1, mat->scale_dtype)[0]);
}

void load_groups(struct group groups[restrict TILE_VECTORS], const struct packed *mat, i64 group,
                 i64 output) {
    if (mat->block_height > 1) {
        for (i64 j = 0; j < TILE_VECTORS; j++) {
            groups[j] =
                (struct group){fixed_zero(mat), block_scale(mat, group, output + j * LANES)};
        }
        return;
    }
    const i64 count = min(mat->height - output, TILE_OUTPUTS), size = scale_size(mat);
    const i64 step = is_input_major(mat) ? 1 : mat->groups;  // between outputs
    const i64 first = is_input_major(mat) ? group * mat->height : group;
    const int in_place = step == 1 && count == TILE_OUTPUTS;
    char buffer[4 * TILE_OUTPUTS];
    const char *scales = mat->scales + (first + output * step) * size;
    if (!in_place) scales = gather(buffer, scales, step * size, size, count, TILE_OUTPUTS);
    for (i64 j = 0; j < TILE_VECTORS; j++) {
        groups[j] =
            (struct group){fixed_zero(mat), adjacent_scales(mat, scales + j * LANES * size)};
    }
    if (!mat->zeros) return;
    const char *zeros =
        mat->zeros + 4 * ((is_input_major(mat) ? first / 8 : first) + output / 8 * step);
    if (!in_place) zeros = gather(buffer, zeros, 4 * step, 4, ceil_div(count, 8), TILE_OUTPUTS / 8);
    for (i64 n = 0; n < TILE_OUTPUTS; n += LANES) {
        const uint32_t words[2] = {word_at(zeros, n / 8), word_at(zeros, (n + LANES - 1) / 8)};
        groups[n / LANES].zero = zero_points(mat, words, n);
    }
}

void load_scales(vec scales[restrict LANES], const struct packed *mat, i64 first_group,
                 i64 output) {
    const i64 count = min(mat->groups - first_group, LANES), size = scale_size(mat);
    if (mat->block_height > 1) {
        for (i64 i = 0; i < count; i++) scales[i] = block_scale(mat, first_group + i, output);
        return;
    }
    const char *source = mat->scales + (output * mat->groups + first_group) * size;
    i64 stride = mat->groups * size;
    uvec square[LANES], edge[LANES];
    // A vector may read into the next outputs' scales, but not past the end of the tensor.
    if ((output + LANES - 1) * mat->groups + first_group + LANES > mat->height * mat->groups) {
        memset(edge, 0, sizeof edge);
        copy_padded(edge, sizeof(uvec), source, stride, min(mat->height - output, LANES),
                    count * size);
        source = (const char *)edge, stride = sizeof(uvec);
    }
    NO_UNROLL for (int i = 0; i < LANES; i++, source += stride) {
        square[i] = (uvec)adjacent_scales(mat, source);
    }
    transpose(square);
    memcpy(scales, square, sizeof square);
}
