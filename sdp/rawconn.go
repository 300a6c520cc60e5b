package sdp

import (
	"net"
	"reflect"
	"runtime"
	"syscall"
)

// SyscallConn is [net.TCPConn.SyscallConn]. No socket carries the connection's bytes, so
// the callbacks get descriptors that stand in for one, for the length of the call.
//
// In Read and Write, system calls give the stream's own bytes, end and errors. So a check of an idle
// connection gets the right answer. Write then waits for the peer to have room for what was written.
//
// Control gives a TCP socket that is not connected. It accepts options, which have no effect.
// Polling it shows a hang-up and reading it fails, so an event loop that takes it gets an error.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	if !c.ok() {
		return nil, syscall.EINVAL
	}
	return rawConn{c}, nil
}

type rawConn struct{ c *Conn }

func (r rawConn) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.c)
	if err := r.c.c.rawControl(f); err != nil {
		return &net.OpError{Op: "raw-control", Net: r.c.c.network, Addr: r.c.c.local, Err: err}
	}
	return nil
}

func (r rawConn) Read(f func(fd uintptr) bool) error {
	defer runtime.KeepAlive(r.c)
	return r.c.c.copyError("raw-read", r.c.c.rawRead(f))
}

func (r rawConn) Write(f func(fd uintptr) bool) error {
	defer runtime.KeepAlive(r.c)
	return r.c.c.copyError("raw-write", r.c.c.rawWrite(f))
}

// connOf returns the Conn whose bytes v reads and writes unchanged, or nil. That is v itself, or
// else what sdpctl go has put inside a connection of package net's.
func connOf(v any) *Conn {
	switch v := v.(type) {
	case *Conn:
		if v.ok() {
			return v
		}
	case socket:
		if netIsPatched {
			raw, _ := rawSocket(v).(rawConn)
			return raw.c
		}
	}
	return nil
}

// embeddedConn returns the connection that a wrapper's struct embeds, or nil.
func embeddedConn(wrapper net.Conn) net.Conn {
	v := reflect.Indirect(reflect.ValueOf(wrapper))
	if v.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range reflect.VisibleFields(v.Type()) {
		if !field.Anonymous || !field.Type.Implements(reflect.TypeFor[net.Conn]()) {
			continue
		}
		if inner, err := v.FieldByIndexErr(field.Index); err == nil && inner.CanInterface() {
			c, _ := inner.Interface().(net.Conn)
			return c
		}
	}
	return nil
}
