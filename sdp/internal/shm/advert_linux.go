package shm

import (
	"bytes"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
)

// An advert is a datagram socket that advertises a listener. It carries no data: a
// dialler connects to it only to learn that the listener exists. Every dial to a plain
// TCP server pays for two such attempts, and a failing connect is several times cheaper
// on a datagram socket than on a stream socket.
//
// Every listener has an advert beside version 1's name. One beside version 2's name says
// that the listener serves TCP too.

// These are the times for which a listener withdraws its adverts.
const (
	// shortageRetry is how often a listener checks whether a shortage has passed. Package
	// limits reads the memory limits no more often than this.
	shortageRetry = 50 * time.Millisecond
	// withheldRetry applies when the kernel withholds a memfd from a listener that has
	// received others. The cause is a policy for some clients or a race for the last
	// descriptor, so it is worth trying again, but seldom, as each failure resets a client.
	withheldRetry = time.Minute
	// forever applies if the listener has never received a memfd.
	forever = 100 * 365 * 24 * time.Hour
)

// openAdvert opens the advert for a listening socket's name.
func (l *listener) openAdvert(listenName []byte) error {
	fd, err := unixSocket(unix.SOCK_DGRAM)
	if err != nil {
		return err
	}
	advert := namedSocket{fd, advertName(listenName)}
	l.adverts = append(l.adverts, advert)
	_ = unix.Shutdown(fd, unix.SHUT_RD) // Nobody may queue anything on it.
	return advert.bind()
}

// allowFallback advertises that the listener's clients can use TCP too, so that either end
// may send them there while its buffer memory is short. It must be called before Accept.
func (l *listener) allowFallback() {
	l.hasFallback = true
	for _, s := range l.sockets {
		if bytes.HasPrefix(s.name, version2.appendPrefix(nil)) && !bytes.ContainsRune(s.name, instanceMark) {
			_ = l.openAdvert(s.name) // If this fails, diallers just stay with shared memory.
		}
	}
}

// withdrawAdverts sends diallers to other transports for at least d. A datagram socket that is
// connected to itself refuses all others with EPERM, and keeps its name.
func (l *listener) withdrawAdverts(d time.Duration, why error) {
	if l.withdrawnUntil.IsZero() {
		for _, s := range l.adverts {
			_ = connect(s.fd, s.name)
		}
		l.reportChange()
	}
	if until := time.Now().Add(d); until.After(l.withdrawnUntil) {
		l.withdrawnUntil, l.withdrawnFor = until, why
	}
}

// TransportErr implements transport.PartialListener.
func (l *listener) TransportErr(settings.Transport) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.withdrawnUntil.IsZero() {
		return nil
	}
	return fmt.Errorf("the shared-memory listener is turning clients away: %w", l.withdrawnFor)
}

// withdrawIfShort withdraws the adverts if the process has no room for another connection.
func (l *listener) withdrawIfShort() {
	if mappingsShort() {
		l.withdrawAdverts(shortageRetry, errTooManyMappings)
	} else if l.hasFallback && memoryShort() {
		l.withdrawAdverts(shortageRetry, errMemoryShort)
	}
}

func (l *listener) closeAdverts() {
	for _, s := range l.adverts {
		closeSocket(s.fd)
	}
	l.adverts = nil
}

func (l *listener) restoreAdvertsIfDue() {
	if l.withdrawnUntil.IsZero() || time.Now().Before(l.withdrawnUntil) {
		return
	}
	for _, s := range l.adverts {
		disconnect(s.fd)
	}
	l.withdrawnUntil = time.Time{}
	l.reportChange()
}

// reportChange is called with the lock held, which the hook needs.
func (l *listener) reportChange() {
	if l.changed != nil {
		go l.changed()
	}
}

// findAdvert looks for a listener on the destination, and then for one on the wildcard
// address. It is the whole of a dial that finds none, so it must not allocate.
func (d *dial) findAdvert() (err error) {
	// The spare socket may belong to another network namespace, and so miss a listener.
	// Only a dial that can fall back uses it.
	fd, reused, dispose := 0, false, closeSocket
	if d.canFallBack {
		fd, reused = spare.Take()
		dispose = func(fd int) { spare.Keep(fd, closeSocket) }
	}
	if !reused {
		if fd, err = unixSocket(unix.SOCK_DGRAM); err != nil {
			return err
		}
	}
	defer dispose(fd)
	h := &d.hello
	h.dst = netip.AddrPortFrom(destination(bare(d.local.Addr()), bare(d.remote.Addr())), d.remote.Port())
	if h.zone, err = zoneIndex(fd, d.remote.Addr()); err != nil {
		return errNoListener
	}
	var buf [maxName]byte
	errno := connect(fd, advertName(d.appendName(buf[:0], version1)))
	if errno == unix.ECONNREFUSED {
		d.wildcard = true
		errno = connect(fd, advertName(d.appendName(buf[:0], version1)))
	}
	if errno == unix.EPERM {
		return errAdvertWithdrawn
	}
	// A lack of memory is a reason to fail only if the listener serves TCP too.
	if errno == 0 && d.canFallBack && memoryShort() && connect(fd, advertName(d.appendName(buf[:0], version2))) == 0 {
		return errMemoryShort
	}
	if errno != 0 {
		return connectError(errno)
	}
	d.localZone, err = zoneIndex(fd, d.local.Addr())
	return err
}
