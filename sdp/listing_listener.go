package sdp

import (
	"net"
	"sync"

	"github.com/sdpnet/sdpnet/internal/conntable"
	"github.com/sdpnet/sdpnet/internal/settings"
)

// A listenerListing is a listener's place in the table that sdpctl conns reads.
type listenerListing struct {
	mu   sync.Mutex
	rows []*conntable.Row // one for each transport; nil unless it is listed
}

// notes returns, for each transport, why lacks says that it is missing.
func notes(lacks func(Transport) error) (all []string) {
	for t := range settings.AllTransports.All() {
		note := ""
		if err := lacks(Transport(t)); err != nil {
			note = err.Error()
		}
		all = append(all, note)
	}
	return all
}

func (l *listenerListing) add(sc scope, addr *net.TCPAddr, lacks func(Transport) error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !sc.env.NoInspect {
		l.rows = sc.table.AddListener(addrPort(addr), settings.AllTransports, notes(lacks))
	}
}

func (l *listenerListing) remove(sc scope) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.rows != nil {
		sc.table.RemoveListener(l.rows)
		l.rows = nil
	}
}

func (l *listener) lacks(t Transport) error { return (&Listener{l: l}).TransportErr(t) }

// relist brings the listener's rows up to date. The caller holds no lock of a driver's.
func (l *listener) relist() {
	l.listing.mu.Lock()
	defer l.listing.mu.Unlock()
	if l.listing.rows == nil {
		return
	}
	for i, note := range notes(l.lacks) {
		row := l.listing.rows[i]
		row.Update(func() { conntable.SetText(row.Note(), note) })
	}
}
