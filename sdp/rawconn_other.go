//go:build !linux

package sdp

import "errors"

// Off Linux every connection is package net's own.

type standIns struct{}

func (*standIns) close() {}

func (*standIns) shutWriter() bool { return false }

func (*conn) rawControl(func(uintptr)) error { return errors.ErrUnsupported }

func (*conn) rawRead(func(uintptr) bool) error { return errors.ErrUnsupported }

func (*conn) rawWrite(func(uintptr) bool) error { return errors.ErrUnsupported }
