//go:build !linux

package main

func readMemlock() memlock { return unlimitedMemlock }
