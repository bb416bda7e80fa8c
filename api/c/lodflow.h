/* lodflow from C99. docs/c_api.md is the manual, and examples/sensors has a whole program.
 *
 * A function that can fail returns an error, or NULL if it succeeded. Strings are UTF-8. Nothing
 * that is passed in is used after the function returns.
 *
 * The binary interface is stable. Later versions add functions, and fields at the end of the two
 * structs of options, whose `size` says which fields the caller knows. */
#ifndef LODFLOW_H
#define LODFLOW_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming) */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lodflow_error lodflow_error;
typedef struct lodflow_model lodflow_model;
typedef struct lodflow_streams lodflow_streams;
typedef struct lodflow_results lodflow_results;

/* It lasts until the error is freed. */
const char* lodflow_error_message(const lodflow_error* error);
/* Like the other functions that free, this takes NULL too. */
void lodflow_error_free(lodflow_error* error);

/* Such as "0.1.0". */
const char* lodflow_version(void);

/* ---- Tensors ---- */

enum {
  LODFLOW_FLOAT32 = 1,
  LODFLOW_FLOAT64 = 2,
  LODFLOW_FLOAT16 = 3,
  LODFLOW_BFLOAT16 = 4,
  LODFLOW_INT64 = 5,
  LODFLOW_INT32 = 6,
  LODFLOW_INT8 = 7,
  LODFLOW_UINT8 = 8,
  LODFLOW_BOOL = 9 /* A byte, which is 0 or 1. */
};

enum { LODFLOW_MAX_RANK = 9 };

/* A row-major array in the host's memory, whose rows may be divided into sequences. */
typedef struct lodflow_tensor {
  const char* name;
  const void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[LODFLOW_MAX_RANK];
  /* Sequence i has the rows from offsets[i] up to offsets[i + 1]. NULL for a plain tensor. */
  const int64_t* offsets;
  int64_t num_sequences;
  /* In an input, 0 stands for 1 if there are offsets. With more levels, those of the next level
   * follow those of the first, which then count sequences of that level. */
  int32_t lod_level;
} lodflow_tensor;

/* Holds the outputs of one call, until it is given to the next, and the memory that a call needs.
 * One thread uses it at a time. After an error it has no tensors. */
lodflow_error* lodflow_results_create(lodflow_results** results);
void lodflow_results_free(lodflow_results* results);
const lodflow_tensor* lodflow_results_tensors(const lodflow_results* results, size_t* count);
/* NULL if there is no such output. */
const lodflow_tensor* lodflow_results_find(const lodflow_results* results, const char* name);

/* ---- Models ---- */

/* A field that is zero has its default. */
typedef struct lodflow_model_options {
  size_t size;           /* sizeof(lodflow_model_options) */
  const char* place;     /* "cpu", which is the default, "cuda" or "cuda:N". */
  const char* precision; /* "float32" (the default), "tf32", "float16", "bfloat16" or "int8". */
  int32_t threads;       /* The default is one for each core. */
} lodflow_model_options;

/* Loads a shared library of operators. */
lodflow_error* lodflow_load_plugin(const char* path);

/* Opens a model's folder or file: lodflow's, Fluid's or ONNX's. `options` may be NULL. */
lodflow_error* lodflow_model_load(const char* path, const lodflow_model_options* options,
                                  lodflow_model** model);
void lodflow_model_free(lodflow_model* model);

/* The declarations, which have no data, and -1 for a size that varies. They last as the model does.
 */
const lodflow_tensor* lodflow_model_inputs(const lodflow_model* model, size_t* count);
const lodflow_tensor* lodflow_model_outputs(const lodflow_model* model, size_t* count);

/* Computes the model's outputs, in eval mode. Any number of threads may do so at once. */
lodflow_error* lodflow_model_run(const lodflow_model* model, const lodflow_tensor* inputs,
                                 size_t num_inputs, lodflow_results* results);

/* ---- Live streams ---- */

/* An output of an ONNX model that is fed to an input in the next call. */
typedef struct lodflow_state {
  const char* output;
  const char* input;
} lodflow_state;

/* A field that is zero has its default. */
typedef struct lodflow_stream_options {
  size_t size; /* sizeof(lodflow_stream_options) */
  const lodflow_state* states;
  size_t num_states;
  const lodflow_tensor* initial; /* The first values of those inputs. The default is zeros. */
  size_t num_initial;
  const char* const* outputs; /* The default is the model's, without those that are state. */
  size_t num_outputs;
  int64_t max_streams; /* How many may be open at once. The default is 100,000. */
  int32_t window;      /* How many keys causal attention sees. The default is all. */
} lodflow_stream_options;

/* `options` may be NULL. The model may be freed before its streams. Any thread may use them. */
lodflow_error* lodflow_streams_create(const lodflow_model* model,
                                      const lodflow_stream_options* options,
                                      lodflow_streams** streams);
void lodflow_streams_free(lodflow_streams* streams);

/* Gives each stream its next chunk. An input has a sequence for each key, and so has an output. A
 * new key opens a stream. An error changes no stream.
 *
 * If the model has one thread on the CPU, a warm call allocates nothing, and takes only locks that
 * belong to `streams` and `results`. That holds for closing and resetting too. */
lodflow_error* lodflow_streams_run(lodflow_streams* streams, const char* const* keys,
                                   size_t num_keys, const lodflow_tensor* inputs, size_t num_inputs,
                                   lodflow_results* results);
/* The same for the last chunks, if there are any. The results have the rows that look-ahead has
 * held back, and the streams end. */
lodflow_error* lodflow_streams_close(lodflow_streams* streams, const char* const* keys,
                                     size_t num_keys, const lodflow_tensor* inputs,
                                     size_t num_inputs, lodflow_results* results);
/* Takes an open stream back to its start. */
lodflow_error* lodflow_streams_reset(lodflow_streams* streams, const char* key);
/* How many are open. */
size_t lodflow_streams_count(const lodflow_streams* streams);

/* Sets `size` to the bytes of a stream's state, and copies those to `buffer` unless that is NULL.
 * It is an error if `capacity` is then too small. */
lodflow_error* lodflow_streams_save(const lodflow_streams* streams, const char* key, void* buffer,
                                    size_t capacity, size_t* size);
/* Opens a stream with a saved state, or replaces the state that it has. */
lodflow_error* lodflow_streams_restore(lodflow_streams* streams, const char* key,
                                       const void* buffer, size_t size);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
