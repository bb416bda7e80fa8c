/* Two sensors send readings at their own pace, and one model smooths both as they come. */
#include <lodflow.h>
#include <stdio.h>
#include <stdlib.h>

static void check(lodflow_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", lodflow_error_message(error));
  exit(1);
}

static void print(const char* const* keys, const lodflow_results* results) {
  const lodflow_tensor* smooth = lodflow_results_find(results, "smooth");
  const float* highest = lodflow_results_find(results, "highest")->data;
  for (int64_t i = 0; i < smooth->num_sequences; ++i) {
    printf("%s:", keys[i]);
    for (int64_t row = smooth->offsets[i]; row < smooth->offsets[i + 1]; ++row)
      printf(" %.1f", ((const float*)smooth->data)[row]);
    printf(" (highest %.1f)\n", highest[i]);
  }
}

int main(int argc, char** argv) {
  const lodflow_model_options options = {.size = sizeof options, .threads = 1};
  lodflow_model* model;
  lodflow_streams* streams;
  lodflow_results* results;
  check(lodflow_model_load(argc > 1 ? argv[1] : "model.pbtxt", &options, &model));
  check(lodflow_streams_create(model, NULL, &streams));
  check(lodflow_results_create(&results));

  /* Each call has four readings: three of the cellar and one of the attic, and then the reverse. */
  const char* keys[] = {"cellar", "attic"};
  const float readings[2][4] = {{8, 12, 8, 28}, {12, 28, 16, 20}};
  const int64_t offsets[2][3] = {{0, 3, 4}, {0, 1, 4}};
  for (int call = 0; call < 2; ++call) {
    const lodflow_tensor chunks = {.name = "reading",
                                   .data = readings[call],
                                   .dtype = LODFLOW_FLOAT32,
                                   .rank = 2,
                                   .shape = {4, 1},
                                   .offsets = offsets[call],
                                   .num_sequences = 2};
    check(lodflow_streams_run(streams, keys, 2, &chunks, 1, results));
    print(keys, results);
  }

  /* The model looks one reading ahead, so each stream's last result comes when it ends. */
  check(lodflow_streams_close(streams, keys, 2, NULL, 0, results));
  print(keys, results);

  lodflow_results_free(results);
  lodflow_streams_free(streams);
  lodflow_model_free(model);
  return 0;
}
