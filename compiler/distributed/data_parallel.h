// Rewrites a training program for ranks that each have a shard of the batch, so that together they
// compute what one process does on all of it.
//
// The loss is not guessed to be a mean or a sum. Wherever the program combines rows of different
// sequences, the ranks exchange what that takes: mean(x) becomes all_reduce(sum(x)) / count.
// Backward then differentiates those exchanges too, and what is left is to sum the parameters'
// gradients.
#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

struct ShardedForward {
  /// The sum of this over all ranks is the loss.
  std::string objective;
  /// The variables of which a rank has only its own rows.
  NameSet shards;
  /// Says where each rank starts to do the work of all, if that happens.
  std::string warning;
};

/// Before any other pass, on a program with unique names. The ranks have shards of `feeds`, and
/// the same values of all else. Throws if the loss, one of `visible` or a parameter would depend on
/// how the batch is cut.
ShardedForward ShardForward(ProgramDesc& program, const Names& feeds, const std::string& loss,
                            const NameSet& visible, int ranks);

/// After all other passes. Sums the gradients that backward has left for these variables.
/// Dense ones go in buckets, each as soon as it is full, and those of tables as rows.
void SumGradients(ProgramDesc& program, const Names& variables);

/// Appends operators that gather those of `fetches` that are shards, or their gradients. Returns
/// the names to fetch instead.
Names GatherFetches(ProgramDesc& program, Names fetches, const NameSet& shards);

/// A program that gives these persistable tensors the values of rank 0.
ProgramDesc BroadcastProgram(const std::vector<VarDesc>& variables);

}  // namespace lodflow
