package cm

import (
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"
	"github.com/sdpnet/sdpnet/verbs"
)

// librdmacm modifies a queue pair while it fetches a reply or a reject, and on a card that waits
// for the firmware. So from the making of its queue pair until it is established, an id is on
// one of a few channels that serve only handshakes, each with its own goroutine.

const (
	// maxHandshakeChannels bounds the threads that can be in such a fetch.
	maxHandshakeChannels = 4
	// channelLinger is how long those beyond the first stay open with no id, for the rest of a burst.
	channelLinger = time.Second
)

// A handshakeChannel is guarded by the manager's lock.
type handshakeChannel struct {
	provider.Manager
	ids    int
	linger *time.Timer
}

// moveAside puts an open id on a handshake channel. If that fails, as when descriptors have
// run out, the handshake still works where it is.
func (m *Manager) moveAside(id provider.ID) {
	if c := m.chooseChannel(id); c != nil && id.Migrate(c.Manager) != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.leaveChannel(id)
	}
}

// chooseChannel counts id on the channel that has the fewest. If none is idle, it opens another.
func (m *Manager) chooseChannel(id provider.ID) *handshakeChannel {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.handshaking) < maxHandshakeChannels && !slices.ContainsFunc(m.handshaking, func(c *handshakeChannel) bool { return c.ids == 0 }) {
		if channel, err := m.host.Open(); err == nil {
			m.handshaking = append(m.handshaking, &handshakeChannel{Manager: channel})
			go m.serveHandshakes(channel)
		} else if len(m.handshaking) == 0 {
			return nil
		}
	}
	c := slices.MinFunc(m.handshaking, func(a, b *handshakeChannel) int { return a.ids - b.ids })
	c.ids++
	m.aside[id] = c
	return c
}

func (m *Manager) serveHandshakes(channel provider.Manager) {
	for event := range m.events(channel) {
		if m.handle(event); event.Type == verbs.EventEstablished {
			m.moveBack(event.ID)
		}
	}
}

// moveBack returns an id to the dispatcher, where its disconnect will wait behind no handshake.
func (m *Manager) moveBack(id provider.ID) {
	m.mu.Lock()
	main := m.channel
	m.mu.Unlock()
	if main != nil && id.Migrate(main) == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.leaveChannel(id)
	}
}

// leaveChannel records that id is on no handshake channel. m.mu is held.
func (m *Manager) leaveChannel(id provider.ID) {
	c := m.aside[id]
	if c == nil {
		return
	}
	delete(m.aside, id)
	switch c.ids--; {
	case c.ids > 0 || c == m.handshaking[0]:
	case c.linger != nil:
		c.linger.Reset(channelLinger)
	default:
		c.linger = time.AfterFunc(channelLinger, func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			if i := slices.Index(m.handshaking, c); i >= 0 && c.ids == 0 {
				m.handshaking = slices.Delete(m.handshaking, i, i+1)
				_ = c.Close()
			}
		})
	}
}
