package mpi

import "unsafe"

// runExitHandlers runs the atexit handlers of this library alone, as unloading it would. Since 4.1
// MPICH takes leave of its launcher there, not in MPI_Finalize. A Go program exits without running
// them, and Hydra would take that for a crash and kill the ranks that are still at work.
//
// libc knows a library's handlers by its __dso_handle, a hidden word of its data that holds its own
// address. Any other such word has no handlers, so passing it does nothing.
func (l *library) runExitHandlers() {
	finalize := cFunc(l.lookup("__cxa_finalize"))
	for _, m := range listMappings() {
		if m.path != l.path || !m.writable || finalize == 0 {
			continue
		}
		for word := m.start; word < m.end; word += unsafe.Sizeof(word) {
			if *at[uintptr](word) == word {
				finalize.Call(word)
			}
		}
	}
}
