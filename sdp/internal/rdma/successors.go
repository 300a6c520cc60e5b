package rdma

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/cm"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/endpoint"
	"github.com/sdpnet/sdpnet/sdp/internal/rdma/sdpwire"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
	"github.com/sdpnet/sdpnet/verbs"
)

// This file makes the queue pairs by which a connection comes back from TCP.

// pathFeatures are those of every path after the first.
const pathFeatures = sdpwire.FeatureMTU | sdpwire.FeatureMove

// An origin is what a connection's paths have in common. It implements transport.Successors.
type origin struct {
	maxMTU atomic.Int32 // for the next path; 0 means no limit
	secret []byte

	// The dialler has these.
	driver *Driver
	config transport.DialConfig // with the port of the acceptor's pathListener

	// The acceptor has these.
	listener *pathListener
	offered  func(number uint32, p transport.Path) bool
}

func (p *path) Successors(secret []byte, offered func(uint32, transport.Path) bool) transport.Successors {
	o := p.origin
	if o.secret, o.offered = secret, offered; o.listener != nil {
		o.listener.add(o)
	}
	return o
}

func (o *origin) Close() {
	if o.listener != nil {
		o.listener.remove(o)
	}
}

func (o *origin) token(message []byte) sdpwire.Token {
	mac := hmac.New(sha256.New, o.secret)
	mac.Write(message)
	return sdpwire.Token(mac.Sum(nil))
}

// diallerToken is the same for every path, since the acceptor finds the connection by it.
// Whoever learns it gains little: the acceptor uses no path before the companion has named it.
func (o *origin) diallerToken() sdpwire.Token { return o.token([]byte("D")) }

func (o *origin) acceptorToken(number uint32) sdpwire.Token {
	return o.token(binary.BigEndian.AppendUint32([]byte("A"), number))
}

var (
	errNoPathListener = errors.New("the acceptor could not open a port for later paths")
	errWrongToken     = errors.New("the RDMA listener does not have the connection's secret")
)

func (o *origin) Dial(ctx context.Context, number uint32) (transport.Path, error) {
	if o.config.Remote.Port() == 0 {
		return nil, errNoPathListener
	}
	if err := o.driver.config.Peers.AwaitAnswer(ctx, hostKey(o.config.Remote.Addr()), o.config.Remote.Port()); err != nil {
		return nil, err
	}
	endTurn, err := o.driver.turns.take(ctx, o.config.Remote.Addr())
	if err != nil {
		return nil, err
	}
	defer endTurn()
	check := func(reply sdpwire.Hello) error {
		if want := o.acceptorToken(number); reply.Features&sdpwire.FeatureMove == 0 || !hmac.Equal(reply.Token[:], want[:]) {
			return errWrongToken
		}
		return nil
	}
	s, err := o.driver.dial(ctx, o.config, func(m *cm.Manager, route cm.Route) (transport.Stream, error) {
		if limit := int(o.maxMTU.Load()); limit != 0 && (route.MaxMTU == 0 || limit < route.MaxMTU) {
			route.MaxMTU = limit
		}
		route.OnLowerMTU = nil // What this connection has found says little about the host's others.
		return m.Dial(ctx, route, func() cm.Conn {
			return newPath(&sdpConn{terms: terms{features: pathFeatures, token: o.diallerToken(), number: number, check: check}}, o)
		})
	})
	p, _ := s.(transport.Path)
	return p, err
}

// A pathListener takes the later paths of one listener's connections. It has a port of its own,
// since they outlive the listener, and the wildcard address, since they outlive a device.
// It opens when the first of them is made, and closes after the last and the listener.
type pathListener struct {
	m      *cm.Manager
	config transport.ListenConfig

	mu       sync.Mutex
	ln       *cm.Listener
	port     uint16
	origins  map[sdpwire.Token]*origin
	orphaned bool // the listener has closed
}

func newPathListener(m *cm.Manager, config transport.ListenConfig) *pathListener {
	wildcard := netip.IPv6Unspecified()
	if config.Addr.Addr().Is4() {
		wildcard = netip.IPv4Unspecified()
	}
	return &pathListener{m: m, origins: map[sdpwire.Token]*origin{}, config: transport.ListenConfig{
		Config: config.Config, Addr: netip.AddrPortFrom(wildcard, 0), V6Only: config.V6Only, Backlog: defaultBacklog,
	}}
}

// open returns the port, or 0 if there is none.
func (l *pathListener) open() (_ uint16, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ln != nil || l.orphaned {
		return l.port, nil
	}
	if l.ln, l.port, err = l.m.ListenOnAnyPort(l.config, l.answerHello); err == nil {
		go drain(l.ln)
	}
	return l.port, err
}

// drain frees the listener's backlog. Each path has gone to its connection before it was accepted.
func drain(ln transport.Listener) {
	for err := error(nil); !errors.Is(err, net.ErrClosed) && !errors.Is(err, transport.ErrLost); {
		_, err = ln.Accept()
	}
}

func (l *pathListener) add(o *origin) {
	token := o.diallerToken()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.origins[token] == nil { // Only a dialler that has used a secret twice finds it taken.
		l.origins[token] = o
	}
}

func (l *pathListener) remove(o *origin) {
	token := o.diallerToken()
	l.change(func() {
		if l.origins[token] == o {
			delete(l.origins, token)
		}
	})
}

func (l *pathListener) orphan() { l.change(func() { l.orphaned = true }) }

// change calls f with the lock held, and then closes the port if nobody needs it any more.
func (l *pathListener) change(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if f(); l.orphaned && len(l.origins) == 0 && l.ln != nil {
		ln := l.ln
		l.ln, l.port = nil, 0
		realtime.Go(func() { _ = ln.Close() }) // Closing an id waits for its events, whose handler takes our lock.
	}
}

func (l *pathListener) answerHello(data []byte) (cm.Conn, cm.Reason) {
	hello, err := sdpwire.ParseHello(data, sdpwire.KindHello)
	if err != nil {
		return nil, cm.NotOffered
	}
	l.mu.Lock()
	o := l.origins[hello.Token]
	l.mu.Unlock()
	if o == nil || hello.Probe || hello.Features&pathFeatures != pathFeatures {
		return nil, cm.NotOffered
	}
	c := &sdpConn{hello: &hello, terms: terms{features: pathFeatures, token: o.acceptorToken(hello.Number)}}
	return offeredPath{newPath(c, o)}, 0
}

// An offeredPath is the acceptor's end of a later path.
type offeredPath struct{ *path }

// Open implements cm.Conn. The connection has the path before the dialler can send on it, so
// that nothing which is acknowledged can be lost with a handshake.
func (p offeredPath) Open(ctx context.Context, ep *endpoint.Endpoint) (verbs.ConnParams, error) {
	params, err := p.path.Open(ctx, ep)
	if err == nil && !p.origin.offered(p.c.hello.Number, p.path) {
		err = cm.ErrDeclined
	}
	return params, err
}

// MaxMTU implements cm.MTULimiter. It may be only our direction that drops large packets.
func (p offeredPath) MaxMTU() (limit int, canLower bool) { return int(p.origin.maxMTU.Load()), true }
