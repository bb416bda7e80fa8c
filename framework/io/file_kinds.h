// Telling formats apart, by a file's first bytes or by its name.
#pragma once

#include <initializer_list>
#include <string_view>

#include "framework/io/files.h"

namespace lodflow {

inline constexpr std::string_view kCheckpointSignature = "lodflow checkpoint\n";

/// What lodflow reads, and all else.
enum class FileKind { kProgram, kParameters, kCheckpoint, kJson, kZip, kOnnx, kOther, kNothing };

/// kNothing if the file is missing, empty or no plain file.
FileKind KindOfFile(const Path& path);

/// Throws if `head`, the start of a file, shows some other format than is wanted, and names it.
void CheckKind(std::string_view head, FileKind wanted);

/// Throws if the name of a file that is to hold `what` promises some other format. `own` has the
/// extensions that are right for it. Those that lodflow does not know promise nothing.
void CheckExtension(const Path& path, std::string_view what,
                    std::initializer_list<std::string_view> own);

/// Throws if the file, which is to be replaced, holds parameters or a checkpoint.
void CheckHoldsNoWeights(const Path& path);

}  // namespace lodflow
