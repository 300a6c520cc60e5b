package agent

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/sdpnet/sdpnet/internal/testkit"
	"github.com/sdpnet/sdpnet/sdp"
)

// An Endpoint says how to listen or dial, in an agent or in the test itself. If
// it lists transports, its connections must get the first, unless Any is set.
type Endpoint struct {
	Network, Address string
	Transports       []sdp.Transport
	Any              bool
	Backlog          int
	KeepAlive        time.Duration
	DialTimeout      time.Duration
}

// At returns e with another host.
func (e Endpoint) At(host string) Endpoint {
	_, port, _ := net.SplitHostPort(e.Address)
	e.Address = net.JoinHostPort(host, port)
	return e
}

// With returns e with other transports.
func (e Endpoint) With(transports ...sdp.Transport) Endpoint {
	e.Transports = transports
	return e
}

func (e Endpoint) strict() bool { return len(e.Transports) > 0 && !e.Any }

// Listen fails unless the listener offers the transport that e requires.
func (e Endpoint) Listen() (*sdp.Listener, error) {
	config := sdp.ListenConfig{Transports: e.Transports, Backlog: e.Backlog, KeepAlive: e.KeepAlive}
	ln, err := config.Listen(context.Background(), e.Network, e.Address)
	if err != nil {
		return nil, err
	}
	if e.strict() {
		if err := ln.(*sdp.Listener).TransportErr(e.Transports[0]); err != nil {
			ln.Close()
			return nil, err
		}
	}
	return ln.(*sdp.Listener), nil
}

// Dialer returns a dialler with e's settings.
func (e Endpoint) Dialer() *sdp.Dialer {
	return &sdp.Dialer{Transports: e.Transports, KeepAlive: e.KeepAlive, Timeout: e.DialTimeout}
}

// Dial dials e, and checks the transport.
func (e Endpoint) Dial(ctx context.Context) (net.Conn, error) {
	return e.Checked(e.Dialer().DialContext(ctx, e.Network, e.Address))
}

// Accept accepts a connection within testkit.Timeout, and checks its transport.
func (e Endpoint) Accept(ln *sdp.Listener) (net.Conn, error) {
	if err := ln.SetDeadline(time.Now().Add(testkit.Timeout)); err != nil {
		return nil, err
	}
	return e.Checked(ln.Accept())
}

// Checked passes on the results of a Dial or Accept, but turns a connection on
// the wrong transport into an error.
func (e Endpoint) Checked(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	if got := sdp.TransportOf(c); e.strict() && got != e.Transports[0] {
		c.Close()
		return nil, fmt.Errorf("got %v, want %v; fallbacks so far: %v", got, e.Transports[0], sdp.ReadStats().Fallbacks)
	}
	return c, nil
}
