// Whether torch's thread pool can be trusted, in a process that may have been forked.
#pragma once

namespace sparsefix {

// True if the calling thread may hold a pool whose threads stayed behind in a parent process.
// Entering such a pool never returns.
bool pool_may_be_dead();

}  // namespace sparsefix
