//go:build !amd64 || purego

package cache

import "unsafe"

const canStream = false

func relax() {}

func fence() {}

func claim(uintptr, int) {}

func fetch(uintptr, int) {}

func stream(dst, src unsafe.Pointer, n int) { Move(dst, src, n) }
