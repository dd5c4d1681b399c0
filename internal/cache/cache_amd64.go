//go:build amd64 && !purego

package cache

import "unsafe"

const canStream = true

func relax()

func claim(line uintptr, bytes int)

func fetch(line uintptr, bytes int)

func fence()

// stream copies whole lines to an aligned dst. Its stores are in no order with others until a fence.
//
//go:noescape
func stream(dst, src unsafe.Pointer, bytes int)
