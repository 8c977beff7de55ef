"""Model-written posts about two events, in three languages."""

import pandas as pd

POSTS = {
    ("quake", "en"): [
        "A strong earthquake has struck the coast of Japan",
        "Buildings collapse as an earthquake shakes Japan",
        "Tsunami warning issued after the Japan earthquake",
        "Rescuers search the rubble after the earthquake in Japan",
        "Aftershocks follow the powerful earthquake in Japan",
    ],
    ("final", "en"): [
        "Argentina beat France in the World Cup final",
        "Messi lifts the World Cup after Argentina win on penalties",
        "Fans celebrate Argentina's World Cup title in the streets",
        "France lose a thrilling World Cup final to Argentina",
        "Messi scores twice in the World Cup final",
    ],
    ("quake", "zh"): [
        "日本沿海发生强烈地震，震感明显",
        "日本地震造成多处房屋倒塌",
        "日本地震后气象厅发布海啸警报",
        "救援队在日本地震灾区搜寻幸存者",
        "日本强烈地震之后余震不断",
    ],
    ("final", "zh"): [
        "阿根廷在世界杯决赛中击败法国",
        "梅西率领阿根廷捧起世界杯冠军奖杯",
        "球迷上街庆祝阿根廷夺得世界杯冠军",
        "世界杯决赛法国点球不敌阿根廷",
        "梅西在世界杯决赛中打进两球",
    ],
    ("quake", "vi"): [
        "Động đất mạnh xảy ra ngoài khơi Nhật Bản",
        "Nhiều ngôi nhà bị sập sau trận động đất ở Nhật Bản",
        "Nhật Bản ban bố cảnh báo sóng thần sau động đất",
        "Đội cứu hộ tìm kiếm nạn nhân động đất tại Nhật Bản",
        "Dư chấn liên tiếp sau trận động đất ở Nhật Bản",
    ],
    ("final", "vi"): [
        "Argentina đánh bại Pháp trong trận chung kết World Cup",
        "Messi cùng Argentina nâng cúp vô địch World Cup",
        "Người hâm mộ ăn mừng chức vô địch World Cup của Argentina",
        "Pháp thua Argentina ở trận chung kết World Cup",
        "Messi ghi hai bàn trong trận chung kết World Cup",
    ],
}
TABLE = pd.DataFrame(
    [(*key, text) for key, texts in POSTS.items() for text in texts],
    columns=["event", "language", "text"],
)
