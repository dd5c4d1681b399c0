package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// exitFutex is a word that the kernel marks as soon as a rank's process begins to end. Its liveness
// lock is released only after all its memory, which takes about 0.1 s for each GB.
//
// It is a robust futex: a thread stores its ID there and lists the word with the kernel, which sets
// ownerDied in it when that thread exits.
type exitFutex struct{ word atomic.Uint32 }

const ownerDied = 1 << 30

// robustList is the kernel's robust_list_head, followed by its only entry.
type robustList struct {
	first, futexOffset, pending uintptr
	entry                       uintptr
}

// acquire has a thread of its own hold the futex until stop is called. Where the kernel refuses, the
// futex is never marked.
func (p *exitFutex) acquire() (stop func()) {
	list, step := new(robustList), make(chan struct{})
	go func() {
		defer close(step)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		const headBytes = unsafe.Offsetof(list.entry)
		var libcList, size uintptr
		_, _, _ = unix.Syscall(unix.SYS_GET_ROBUST_LIST, 0, uintptr(unsafe.Pointer(&libcList)), uintptr(unsafe.Pointer(&size)))
		list.first, list.entry = uintptr(unsafe.Pointer(&list.entry)), uintptr(unsafe.Pointer(list))
		list.futexOffset = uintptr(unsafe.Pointer(p)) - list.first
		p.word.Store(uint32(unix.Gettid()))
		_, _, _ = unix.Syscall(unix.SYS_SET_ROBUST_LIST, uintptr(unsafe.Pointer(list)), headBytes, 0)
		step <- struct{}{}
		<-step
		_, _, _ = unix.Syscall(unix.SYS_SET_ROBUST_LIST, libcList, headBytes, 0)
		runtime.KeepAlive(list)
	}()
	<-step
	return func() {
		step <- struct{}{}
		<-step
	}
}

func (p *exitFutex) hasOwnerDied() bool { return p.word.Load()&ownerDied != 0 }
