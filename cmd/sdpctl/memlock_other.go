//go:build !linux

package main

func lockedMemoryLimit() uint64 { return noLimit }
