package inspect

import "time"

// SetRates gives the connections of now their rates since an earlier look.
func SetRates(now, earlier []Process, elapsed time.Duration) {
	before := map[int]map[uint64]*Conn{}
	for _, p := range earlier {
		before[p.PID] = map[uint64]*Conn{}
		for i, c := range p.Conns {
			before[p.PID][c.ID] = &p.Conns[i]
		}
	}
	rate := func(is, was *uint64) *float64 {
		if is == nil || was == nil {
			return nil
		}
		return new(float64(less(*is, *was)) / elapsed.Seconds())
	}
	unborn := &Conn{BytesRead: new(uint64), BytesWritten: new(uint64)}
	for _, p := range now {
		for i := range p.Conns {
			c := &p.Conns[i]
			was, ok := before[p.PID][c.ID]
			if !ok {
				was = unborn
			}
			c.Rates = Rates{rate(c.BytesRead, was.BytesRead), rate(c.BytesWritten, was.BytesWritten)}
		}
	}
}
