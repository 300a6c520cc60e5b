//go:build !(amd64 || arm64) || race

package conntable

func (c *Counter) Add(n int) { c.n.Add(uint64(n)) }

// Set stores only a change, since an atomic store costs more than a load.
func (c *Counter) Set(n int) {
	if c.n.Load() != uint64(n) {
		c.n.Store(uint64(n))
	}
}
