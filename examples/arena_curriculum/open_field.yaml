# Large food, anywhere in an empty arena.
!ArenaConfig
arenas:
  0: !Arena
    timeLimit: 250
    items:
      - !Item
        name: GoodGoal
        sizes: [!Vector3 {x: 3, y: 3, z: 3}]
