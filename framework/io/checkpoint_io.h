// docs/formats.md has the layout.
#pragma once

#include <string>

#include "framework/io/files.h"
#include "framework/runtime/executor.h"

namespace lodflow {

struct Checkpoint {
  ModelState state;
  std::string position;
};

Checkpoint ReadCheckpoint(const Path& path);

/// The tensors may be on any place. It replaces no other file than a checkpoint.
void WriteCheckpoint(const Checkpoint& checkpoint, const Path& file);

}  // namespace lodflow
