package mem

import "github.com/sdpnet/sdpnet/sdp/internal/rdma/provider"

// An Account limits the buffer memory that connections have beyond their own
// minimum, whether it is registered or on the heap. Unread bytes always draw on it,
// and other buffers only while the process is confined by a memory cgroup or by strict
// overcommit. Outside tests it is the process's one account, in package limits.
type Account interface {
	Confined() bool
	Limit() int64
	Take(n int64) bool
	Return(n int64)
}

// A Portion is a part of the account, in twelfths.
type Portion int64

// Connections can't be made to give back what they have charged, and on the heap the
// collector may double it. So their charges stop at two thirds of the account, which in
// the smallest is one full connection, and those that only buy speed stop at a quarter.
// Growth buffers may have up to half, if it is free.
const (
	Needed        Portion = 8
	Speculative   Portion = 3
	growthPortion Portion = 6
)

// Portion returns the present size of p.
func (m *Manager) Portion(p Portion) int64 { return m.account.Limit() * int64(p) / 12 }

// A Client is one connection's use of a manager. The connection serialises the calls
// that concern its charge.
type Client struct {
	*Manager
	pd       provider.PD
	confined bool
	charge   int64
}

// NewClient returns a client whose pools are registered in pd.
func (m *Manager) NewClient(pd provider.PD) Client {
	return Client{Manager: m, pd: pd, confined: m.account.Confined()}
}

// Confined reports whether the connection must charge even memory that holds no bytes to the account.
// The answer is fixed for the connection's life.
func (c *Client) Confined() bool { return c.confined }

// Charge returns how much of the account the connection holds.
func (c *Client) Charge() int64 { return c.charge }

// RaiseCharge has the connection hold at least n bytes of the account, unless that
// would take the charges of all connections together beyond p.
func (c *Client) RaiseCharge(n int64, p Portion) bool {
	more := n - c.charge
	if more <= 0 {
		// What was charged for unread bytes must not be kept for speed past that portion.
		return p == Needed || c.charged.Load() <= c.Portion(p)
	}
	if limit := c.Portion(p); c.charged.Add(more) > limit || !c.account.Take(more) {
		c.charged.Add(-more)
		return false
	}
	c.charge = n
	return true
}

// LowerCharge has the connection hold at most n bytes of the account.
func (c *Client) LowerCharge(n int64) {
	if less := c.charge - n; less > 0 {
		c.charge = n
		c.charged.Add(-less)
		c.account.Return(less)
	}
}
