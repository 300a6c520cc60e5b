package sdp

import (
	"net"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// Package net's defaults.
const (
	defaultKeepAlive = 15 * time.Second
	defaultProbes    = 9
)

// options are the settings of a connection.
type options struct {
	keepAlive    net.KeepAliveConfig
	readBuffer   int
	writeBuffer  int
	abortOnClose bool
}

// newOptions reads the keepalive fields of a Dialer or a ListenConfig.
func newOptions(period time.Duration, config net.KeepAliveConfig) options {
	o := options{keepAlive: net.KeepAliveConfig{Idle: defaultKeepAlive, Interval: defaultKeepAlive, Count: defaultProbes}}
	if !config.Enable {
		config = net.KeepAliveConfig{Enable: period >= 0, Idle: period}
	}
	o.setKeepAlive(config)
	return o
}

// setKeepAlive takes zero for the default, and a negative value for no change.
func (o *options) setKeepAlive(config net.KeepAliveConfig) {
	k := &o.keepAlive
	k.Enable, k.Idle, k.Interval = config.Enable, keepAliveTime(k.Idle, config.Idle), keepAliveTime(k.Interval, config.Interval)
	if config.Count == 0 {
		k.Count = defaultProbes
	} else if config.Count > 0 {
		k.Count = min(config.Count, 127)
	}
}

// keepAliveTime keeps to what Linux can be told: whole seconds, up to 32767.
func keepAliveTime(old, d time.Duration) time.Duration {
	switch {
	case d < 0:
		return old
	case d == 0:
		return defaultKeepAlive
	}
	return (min(d, 32767*time.Second) + time.Second - 1).Truncate(time.Second)
}

func (o *options) tuning() transport.Tuning {
	return transport.Tuning{ReadBuffer: o.readBuffer, WriteBuffer: o.writeBuffer, KeepAlive: o.keepAlive}
}

// settable returns the error of a Set method, if it has one.
func (c *Conn) settable() error {
	switch {
	case !c.ok():
		return syscall.EINVAL
	case c.c.isClosed():
		return &net.OpError{Op: "set", Net: c.c.network, Addr: c.c.local, Err: net.ErrClosed}
	}
	return nil
}

func (c *Conn) set(change func(o *options)) error {
	if err := c.settable(); err != nil {
		return err
	}
	c.c.optionsMu.Lock()
	defer c.c.optionsMu.Unlock()
	change(&c.c.options)
	c.c.stream.Tune(c.c.options.tuning())
	return nil
}

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error {
	err := c.settable()
	if err == nil {
		c.c.in.deadline.set(t)
	}
	return err
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error {
	err := c.settable()
	if err == nil {
		c.c.out.deadline.set(t)
	}
	return err
}

// SetKeepAlive says whether to probe the peer's host. Shared memory needs no
// probes, and sends none.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	return c.set(func(o *options) { o.keepAlive.Enable = keepalive })
}

// SetKeepAlivePeriod sets the time between probes that are answered.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.set(func(o *options) { o.keepAlive.Idle = keepAliveTime(o.keepAlive.Idle, d) })
}

// SetKeepAliveConfig sets how the peer's host is probed. An RDMA connection that can
// move to TCP is probed there, by the kernel. Any other is probed after Idle, and fails
// when the device gives up, which takes about 4 s, or after Count times Interval if that is sooner.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.set(func(o *options) { o.setKeepAlive(config) })
}

// SetLinger with 0 makes Close reset the connection. Any other value has it
// deliver what was written, which is the default.
func (c *Conn) SetLinger(sec int) error {
	return c.set(func(o *options) { o.abortOnClose = sec == 0 })
}

// SetReadBuffer limits how many bytes may arrive unread. Over rdma the limit is
// bytes, in place of 4 MiB, and over shared memory it is as [Conn.SetWriteBuffer] says.
// Room that the peer has been granted already is not taken back. An rsocket's buffer
// is fixed.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.set(func(o *options) { o.readBuffer = max(bytes, 1) })
}

// SetWriteBuffer limits how far Write may get ahead of the peer's reading over
// shared memory. The limit is twice the sum of this end's write buffer and the
// peer's read buffer, of those that have been set, between 128 KiB and 4 MiB. Small
// writes may get 8 KiB further. Over RDMA it has no effect: Write accepts only what
// the peer has room for.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.set(func(o *options) { o.writeBuffer = max(bytes, 1) })
}

// SetNoDelay has no effect: writes are joined only when they outrun the network.
func (c *Conn) SetNoDelay(bool) error { return c.settable() }
