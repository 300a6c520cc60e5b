package agent

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

var flows table[*Flow]

// FlowOf returns a connection, for a command that is defined in a test package.
func FlowOf(id ID) *Flow { return flows.get(id) }

// A Conn describes one of the agent's connections.
type Conn struct {
	ID            ID
	Transport     string
	Local, Remote netip.AddrPort
	Fallbacks     []string // the reasons that sdp.ReadStats counted during its dial
}

// addConn gives the flow no timeout, because the test bounds its wait for a reply,
// and may leave a Read waiting for as long as it likes.
func addConn(c net.Conn, err error) (Conn, error) {
	if err != nil {
		return Conn{}, err
	}
	id := flows.add(&Flow{Conn: c})
	return Conn{ID: id, Transport: sdp.TransportOf(c).String(), Local: addrPort(c.LocalAddr()), Remote: addrPort(c.RemoteAddr())}, nil
}

func addrPort(a net.Addr) netip.AddrPort {
	p := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(p.Addr().Unmap(), p.Port())
}

// A Sequel is what follows a successful Send. It follows at once, so an exit
// leaves the library no time to finish anything.
type Sequel int

// The sequels.
const (
	StayOpen Sequel = iota
	CloseWrite
	Exit
	CloseAndExit
)

// A Transfer is a number of bytes on a connection.
type Transfer struct {
	Conn  ID
	Bytes int64
	Then  Sequel // for Send only
}

// A Status is how far a connection has got.
type Status struct {
	Received  int64
	LastWrite time.Time // when its latest Write began
}

// A KeepAlive is a setting for a connection.
type KeepAlive struct {
	Conn   ID
	Config net.KeepAliveConfig
}

// The commands for connections. Most call the method of Flow that has their name.
var (
	// Dial dials with package sdp.
	Dial = Define("Dial", func(e Endpoint) (Conn, error) {
		before := sdp.ReadStats().Fallbacks
		c, err := addConn(e.Dial(context.Background()))
		for reason, n := range sdp.ReadStats().Fallbacks {
			for range n - before[reason] {
				c.Fallbacks = append(c.Fallbacks, reason)
			}
		}
		return c, err
	})

	// DialPlain dials with package net.
	DialPlain = Define("DialPlain", func(e Endpoint) (Conn, error) {
		d := net.Dialer{KeepAlive: e.KeepAlive, Timeout: e.DialTimeout}
		return addConn(d.Dial(e.Network, e.Address))
	})

	// Send returns how many bytes it wrote.
	Send = Define("Send", func(tr Transfer) (int64, error) {
		f := FlowOf(tr.Conn)
		before := f.Sent()
		err := f.Send(tr.Bytes)
		if err == nil && tr.Then == CloseWrite {
			err = f.CloseWrite()
		}
		if err == nil && tr.Then == CloseAndExit {
			err = f.Close()
		}
		if err == nil && (tr.Then == Exit || tr.Then == CloseAndExit) {
			syscall.Exit(0)
		}
		return f.Sent() - before, err
	})

	// Receive returns how many bytes it read.
	Receive = Define("Receive", func(tr Transfer) (int64, error) {
		f := FlowOf(tr.Conn)
		before := f.Received()
		err := f.Receive(tr.Bytes)
		return f.Received() - before, err
	})

	// Exchange needs an echo server at the other end.
	Exchange = DefineAction("Exchange", func(tr Transfer) error { return FlowOf(tr.Conn).Exchange(tr.Bytes) })

	// Fill returns how many bytes the connection has sent since it was opened.
	Fill = Define("Fill", func(id ID) (int64, error) {
		f := FlowOf(id)
		err := f.Fill()
		return f.Sent(), err
	})

	// Drain returns how many bytes the connection has received since it was opened.
	Drain = Define("Drain", func(id ID) (int64, error) {
		f := FlowOf(id)
		err := f.Drain()
		return f.Received(), err
	})

	// Progress may be called while a Send or Receive is running.
	Progress = Define("Progress", func(id ID) (Status, error) {
		f := FlowOf(id)
		return Status{f.Received(), f.LastWrite()}, nil
	})

	// SetKeepAlive is for a connection on any transport.
	SetKeepAlive = DefineAction("SetKeepAlive", func(k KeepAlive) error {
		return FlowOf(k.Conn).Conn.(interface {
			SetKeepAliveConfig(net.KeepAliveConfig) error
		}).SetKeepAliveConfig(k.Config)
	})

	// Close closes a connection.
	Close = DefineAction("Close", func(id ID) error { return FlowOf(id).Close() })
)
